"""Accumulators for a stage's stream of regression targets, and the statistics derived from them."""
