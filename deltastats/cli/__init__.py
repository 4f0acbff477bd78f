"""The command line: one module for each command, and the flags and output that they share."""
