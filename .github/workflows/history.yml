name: history

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: write

# Runs add to one branch, so they go one at a time. By default a newer push would replace a
# pending one.
concurrency:
  group: history
  queue: max

jobs:
  record:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0
      - uses: ./.github/actions/install
      - name: Check out the earlier results
        run: |
          if git show-ref --verify --quiet refs/remotes/origin/benchmarks; then
            git worktree add -B benchmarks .asv/results origin/benchmarks
          else
            git worktree add --orphan -b benchmarks .asv/results
          fi
      # Hosted runners differ in their processors, and each model gets its own graphs.
      - name: Record this commit
        run: |
          model=$(grep -m1 'model name' /proc/cpuinfo | cut -d: -f2 | tr -cs '[:alnum:]' -)
          .venv/bin/sinkspec record --machine "runner${model%-}"
      - name: Keep the results, failed benchmarks included
        if: ${{ !cancelled() && hashFiles('.asv/html/index.json') != '' }}
        working-directory: .asv/results
        run: |
          git add --all
          git -c user.name=github-actions -c user.email=github-actions@users.noreply.github.com \
            commit --message "Record $GITHUB_SHA"
          git push origin benchmarks
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: history-site
          path: .asv/html
          include-hidden-files: true
