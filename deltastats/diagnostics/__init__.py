"""Diagnostics of annotations, settings and targets. Each finding type is next to its check."""
