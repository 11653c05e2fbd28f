name: gate

on: pull_request

permissions:
  contents: read

concurrency:
  group: gate-${{ github.ref }}
  cancel-in-progress: true

jobs:
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        backend: [numpy, torch, jax, tensorflow]
    steps:
      # HEAD is the pull request merged into its base, which is HEAD's first parent.
      - uses: actions/checkout@v7
        with:
          fetch-depth: 2
      - uses: ./.github/actions/install
      - name: Compare with the base
        env:
          BACKEND: ${{ matrix.backend }}
        run: .venv/bin/sinkspec gate HEAD^1 HEAD --backend "$BACKEND" --markdown build/gate.md
      - name: Show the summary
        if: ${{ !cancelled() && hashFiles('build/gate.md') != '' }}
        run: cat build/gate.md >> "$GITHUB_STEP_SUMMARY"
