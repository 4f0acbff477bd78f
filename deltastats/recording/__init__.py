"""Statistics of the targets that a live model encodes: accumulator, hooks and pickled state."""
