- id: deltastats-check
  name: deltastats check
  description: Check object detection annotations. Name them in `args` or in pyproject.toml.
  entry: deltastats check --quiet
  language: python
  # One changed label file is not a dataset.
  pass_filenames: false
  # pre-commit does not select a hook for a deleted file, and a deleted image is an error.
  always_run: true
