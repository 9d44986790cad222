# Copy this file to .github/workflows/shardcheck.yml. Every day, it runs your tests on the jax release that you use and
# on the latest release. The job fails if the latest release breaks one of your tests.
name: shardcheck

on:
  schedule:
    - cron: "17 5 * * *"
  workflow_dispatch:

permissions:
  contents: read

env:
  # Set this to the jax release that your project uses now.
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
          # Set this repository variable to the git URL (git+https://...) or the path of your copy of shardcheck.
          SOURCE: ${{ vars.SHARDCHECK_SOURCE }}
        run: pip install "${SOURCE:?set the repository variable SHARDCHECK_SOURCE}"
      - name: Compare releases
        # Remove --no-suite to run shardcheck's own suite too. Every fault that the latest release introduces then fails
        # the job, until you pass its name to --accept.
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
