"""Tuning of a recipe's anchors, thresholds and weights to a dataset."""
