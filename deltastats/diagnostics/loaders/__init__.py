"""Diagnostics of how each framework's data loader handles a dataset."""
