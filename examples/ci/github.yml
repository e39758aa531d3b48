name: evals

on:
  pull_request:
  # Runs on main build the trial history that makes pull requests cheap.
  push:
    branches: [main]

permissions:
  contents: read
  pull-requests: write

# A new push to a pull request cancels the old run, which could overwrite the newer comment.
concurrency:
  group: evals-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  gate:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.15"
      - run: pip install -r requirements.txt # what your own providers import, if anything
      - id: gate
        uses: YOUR_ORG/errorbar@REF
        with:
          suite: evals/errorbar.yaml
          against: git:${{ github.base_ref || github.ref_name }}
        env:
          OPENAI_API_KEY: ${{ secrets.OPENAI_API_KEY }}
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() && steps.gate.outputs.junit-file != '' }}
        with:
          name: errorbar
          path: |
            ${{ steps.gate.outputs.junit-file }}
            ${{ steps.gate.outputs.report-file }}
            ${{ steps.gate.outputs.run-file }}
