# Add to .gitlab-ci.yml, and set the first two variables.
annotations:
  image: python:3.15
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
  variables:
    DELTASTATS: ./third_party/deltastats # anything pip installs: a directory, a wheel or a git+ URL
    ANNOTATIONS: examples/synthetic.json
    GIT_SUBMODULE_STRATEGY: normal
  before_script:
    # For annotations in Git LFS, also install git-lfs here and run `git lfs install`.
    - pip install "$DELTASTATS"
  script:
    # The target branch: the merge commit's parent in a merged-results pipeline, else the merge base.
    - TARGET_SHA="${CI_MERGE_REQUEST_TARGET_BRANCH_SHA:-$CI_MERGE_REQUEST_DIFF_BASE_SHA}"
    - git fetch --depth 1 origin "$TARGET_SHA"
    - git worktree add --force --detach .target "$TARGET_SHA"
    # The merge request that adds the annotations has none to compare with.
    - if [ -e ".target/$ANNOTATIONS" ]; then set -- --baseline ".target/$ANNOTATIONS"; fi
    - deltastats check "$ANNOTATIONS" "$@" --html deltastats.html --junit deltastats.xml
  artifacts:
    when: always
    paths: [deltastats.html]
    reports:
      junit: deltastats.xml
