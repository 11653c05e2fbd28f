name: install
description: Creates .venv with every framework, the baseline libraries and asv.

runs:
  using: composite
  steps:
    - uses: actions/setup-python@v7
      with:
        python-version: "3.11"
        cache: pip
        cache-dependency-path: constraints.txt
    - run: make install
      shell: bash
