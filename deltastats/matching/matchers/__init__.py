"""Matchers: they assign a ground-truth box to each positive anchor or proposal."""
