name: errorbar
description: Gate a change on an LLM eval suite, and tell a real regression from noise.
branding:
  icon: bar-chart-2
  color: blue

inputs:
  suite:
    description: The suite, or its directory. By default, errorbar.yaml.
    default: ""
  against:
    description: >-
      `git:REF` for the merge base with REF, such as `git:main`, `baseline` for the suite's committed baseline,
      `server:baseline`, a baseline or run file, or `none`.
      `auto` is the server's baseline if there is a server, and the committed one if not.
    default: auto
  server-url:
    description: The team server, which then provides the baseline, the cache and the trial history.
    default: ""
  server-key:
    description: An API key of the team server. It needs the write scope, unless `share` is false.
    default: ""
  share:
    description: "`false` to keep the run off the team server."
    default: "true"
  args:
    description: More flags for `errorbar run`. Quotes group arguments, and nothing is expanded.
    default: ""
  working-directory:
    description: The directory to run in. The other paths are relative to it.
    default: .
  junit-file:
    description: Where to write JUnit XML. By default, a new temporary directory.
    default: ""
  comment:
    description: "`false` for no pull request comment."
    default: "true"
  comment-key:
    description: Gives each job that runs the same suite, as in a matrix, a separate comment and history.
    default: ""
  github-token:
    description: Fetches the base of `git:REF`, and writes the comment, which needs write access to pull requests.
    default: ${{ github.token }}

outputs:
  verdict:
    description: pass, regression, fail, inconclusive or error.
    value: ${{ steps.gate.outputs.verdict }}
  exit-code:
    description: The gate's exit code.
    value: ${{ steps.gate.outputs.exit-code }}
  summary:
    description: The reason for the verdict, on one line.
    value: ${{ steps.gate.outputs.summary }}
  link:
    description: The run's page on the team server. Empty if it was not shared.
    value: ${{ steps.gate.outputs.link }}
  junit-file:
    description: The path of the JUnit XML.
    value: ${{ steps.gate.outputs.junit-file }}
  report-file:
    description: The path of the JSON report. Empty if there is none.
    value: ${{ steps.gate.outputs.report-file }}
  run-file:
    description: The path of the run, with every prompt and output. Empty if there is none.
    value: ${{ steps.gate.outputs.run-file }}

runs:
  using: composite
  steps:
    # No separate virtual environment: Python providers import the user's dependencies.
    - id: install
      name: Install errorbar
      shell: bash
      run: python3 -m pip install --quiet --disable-pip-version-check "$GITHUB_ACTION_PATH"

    - id: prepare
      name: Fetch the base
      shell: bash
      env:
        INPUT_SUITE: ${{ inputs.suite }}
        INPUT_AGAINST: ${{ inputs.against }}
        INPUT_WORKING_DIRECTORY: ${{ inputs.working-directory }}
        INPUT_COMMENT_KEY: ${{ inputs.comment-key }}
        INPUT_GITHUB_TOKEN: ${{ inputs.github-token }}
      run: python3 -E "$GITHUB_ACTION_PATH/action/prepare.py"

    - id: restore
      name: Restore the trial history
      if: ${{ steps.prepare.outputs.cache-key != '' }}
      continue-on-error: true
      uses: actions/cache/restore@v6
      with:
        path: ${{ steps.prepare.outputs.history-directory }}
        key: ${{ steps.prepare.outputs.cache-key }}
        restore-keys: ${{ steps.prepare.outputs.restore-keys }}

    - id: base
      name: Select the base of a push
      if: ${{ steps.prepare.outputs.against != '' }}
      shell: bash
      env:
        INPUT_WORKING_DIRECTORY: ${{ inputs.working-directory }}
        INPUT_GITHUB_TOKEN: ${{ inputs.github-token }}
        FETCHED_AGAINST: ${{ steps.prepare.outputs.against }}
        PREVIOUS_COMMIT: ${{ steps.prepare.outputs.previous-commit }}
        HISTORY_DIRECTORY: ${{ steps.prepare.outputs.history-directory }}
      run: python3 -E "$GITHUB_ACTION_PATH/action/push_base.py"

    # This step runs the user's code, so it is not given the token. exec lets it receive cancellation signals.
    - id: gate
      name: Run the gate
      shell: bash
      env:
        INPUT_SUITE: ${{ inputs.suite }}
        INPUT_AGAINST: ${{ inputs.against }}
        INPUT_SERVER_URL: ${{ inputs.server-url }}
        INPUT_SERVER_KEY: ${{ inputs.server-key }}
        INPUT_SHARE: ${{ inputs.share }}
        INPUT_ARGS: ${{ inputs.args }}
        INPUT_WORKING_DIRECTORY: ${{ inputs.working-directory }}
        INPUT_JUNIT_FILE: ${{ inputs.junit-file }}
        FETCHED_AGAINST: ${{ steps.base.outputs.against }}
        HISTORY_DIRECTORY: ${{ steps.prepare.outputs.history-directory }}
      run: exec python3 -E "$GITHUB_ACTION_PATH/action/gate.py"

    # Before the verdict, so that a rerun of a red build has this run's trials.
    - id: save
      name: Save the trial history
      if: ${{ steps.prepare.outputs.may-save != '' }}
      continue-on-error: true
      uses: actions/cache/save@v6
      with:
        path: ${{ steps.prepare.outputs.history-directory }}
        key: ${{ steps.prepare.outputs.cache-key }}

    - id: comment
      name: Update the pull request comment
      if: ${{ inputs.comment != 'false' }}
      continue-on-error: true
      shell: bash
      env:
        INPUT_SUITE: ${{ inputs.suite }}
        INPUT_WORKING_DIRECTORY: ${{ inputs.working-directory }}
        INPUT_COMMENT_KEY: ${{ inputs.comment-key }}
        INPUT_GITHUB_TOKEN: ${{ inputs.github-token }}
        MARKDOWN_FILE: ${{ steps.gate.outputs.markdown-file }}
      run: python3 -E "$GITHUB_ACTION_PATH/action/comment.py"

    - id: verdict
      name: Exit with the gate's exit code
      shell: bash
      env:
        EXIT_CODE: ${{ steps.gate.outputs.exit-code }}
      run: exit "${EXIT_CODE:-3}"
