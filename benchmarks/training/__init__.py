"""Train detectors, to test the advice of `tune` and the verdicts, and the estimate's range."""
