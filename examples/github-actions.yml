# Save as .github/workflows/annotations.yml, and set the two variables.
name: annotations
on: pull_request

permissions:
  contents: read

env:
  DELTASTATS: ./third_party/deltastats # anything pip installs: a directory, a wheel or a git+ URL
  ANNOTATIONS: examples/synthetic.json

jobs:
  check:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 2
          lfs: true
          submodules: true
      # The job runs on a merge commit, whose first parent is the target branch.
      - id: target
        run: echo "sha=$(git rev-parse HEAD^1)" >> "$GITHUB_OUTPUT"
      - uses: actions/checkout@v7
        with:
          ref: ${{ steps.target.outputs.sha }}
          path: .target
          lfs: true
          submodules: true
      - uses: actions/setup-python@v7
        with:
          python-version: "3.15"
      - run: pip install "$DELTASTATS"
      - name: Check the annotations against the target branch's
        run: |
          # The pull request that adds the annotations has none to compare with.
          if [ -e ".target/$ANNOTATIONS" ]; then set -- --baseline ".target/$ANNOTATIONS"; fi
          deltastats check "$ANNOTATIONS" "$@" --html deltastats.html --markdown - >> "$GITHUB_STEP_SUMMARY"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: deltastats
          path: deltastats.html
