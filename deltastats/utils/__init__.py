"""Utilities that are independent of detection: errors, files, text, threads and arrays."""
