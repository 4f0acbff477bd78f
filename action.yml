name: deltastats check
description: Check object detection annotations, and annotate the pull request with new errors.
branding:
  icon: crop
  color: blue

inputs:
  annotations:
    description: The training annotations, one file or directory on each line.
    required: true
  val:
    description: The validation splits, one path or split name on each line.
    default: ""
  arguments:
    description: Other options of `deltastats check`, separated by whitespace. Quotes are literal.
    default: ""
  baseline:
    description: In a pull request, use the target branch's annotations as the baseline.
    default: "true"
  working-directory:
    description: The directory to run in, relative to the repository root.
    default: .
  python-version:
    description: The Python version that runs deltastats.
    default: "3.15"

runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v7
      with:
        python-version: ${{ inputs.python-version }}
        update-environment: false
    - name: Install deltastats
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
      run: |
        "$PYTHON" -m venv "$RUNNER_TEMP/deltastats"
        "$PYTHON" -m pip --python "$RUNNER_TEMP/deltastats" install --quiet "$GITHUB_ACTION_PATH"
    - id: target
      name: Find the target commit
      if: inputs.baseline == 'true' && github.event_name == 'pull_request'
      shell: bash
      env:
        BASE_SHA: ${{ github.event.pull_request.base.sha }}
      run: |
        # The first parent of GitHub's test merge can be newer than the event's base commit.
        if [ "$(git rev-parse HEAD)" = "$GITHUB_SHA" ]; then
          BASE_SHA=$(git cat-file commit HEAD | awk '$1 == "parent" && !count++ { print $2 }')
        fi
        echo "sha=$BASE_SHA" >> "$GITHUB_OUTPUT"
    - if: steps.target.outputs.sha
      uses: actions/checkout@v7
      with:
        ref: ${{ steps.target.outputs.sha }}
        path: .deltastats-target
        lfs: true
        submodules: true
        persist-credentials: false
    - name: Check the annotations
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        ANNOTATIONS: ${{ inputs.annotations }}
        VAL: ${{ inputs.val }}
        ARGUMENTS: ${{ inputs.arguments }}
        DIRECTORY: ${{ inputs.working-directory }}
        TARGET_SHA: ${{ steps.target.outputs.sha }}
      run: |
        # Outside the workspace, the target's labels cannot be read as part of the dataset.
        target=$(mktemp -d "$RUNNER_TEMP/deltastats-target.XXXXXX")/target
        if [ -n "$TARGET_SHA" ]; then mv "$GITHUB_WORKSPACE/.deltastats-target" "$target"; fi
        read -r -d '' -a options <<< "$ARGUMENTS" || true
        files=()
        while IFS= read -r path; do
          [ -n "$path" ] || continue
          files+=("$path")
          # A pull request that adds a file has no baseline for it.
          if [ -e "$target/$DIRECTORY/$path" ]; then options+=("--baseline=$target/$DIRECTORY/$path"); fi
        done <<< "$ANNOTATIONS"
        while IFS= read -r split; do
          if [ -n "$split" ]; then options+=("--val=$split"); fi
        done <<< "$VAL"
        scripts=bin
        if [ "$RUNNER_OS" = Windows ]; then scripts=Scripts; fi
        "$RUNNER_TEMP/deltastats/$scripts/deltastats" check "${options[@]}" --output-format github \
          --markdown - -- "${files[@]}" >> "$GITHUB_STEP_SUMMARY"
