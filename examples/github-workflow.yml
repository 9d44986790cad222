# Copy to .github/workflows/shardcheck.yml. Each day it runs your tests on the jax that you use and on the latest
# one, and fails when a release breaks one of them.
name: shardcheck

on:
  schedule:
    - cron: "17 5 * * *"
  workflow_dispatch:

permissions:
  contents: read

env:
  JAX_IN_USE: "0.10.2"

jobs:
  releases:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install shardcheck
        env:
          # A repository variable: the git URL (git+https://...) or the path of your copy of shardcheck.
          SOURCE: ${{ vars.SHARDCHECK_SOURCE }}
        run: pip install "${SOURCE:?set the repository variable SHARDCHECK_SOURCE}"
      - name: Compare releases
        # Without --no-suite, every fault that a release brings fails the job too, until you --accept it.
        run: >-
          shardcheck releases "$JAX_IN_USE" latest --with . --pytest tests --no-suite
          --html report.html --markdown summary.md
      - name: Show the summary
        if: ${{ !cancelled() && hashFiles('summary.md') != '' }}
        run: cat summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: shardcheck
          path: |
            report.html
            shardcheck-results/
