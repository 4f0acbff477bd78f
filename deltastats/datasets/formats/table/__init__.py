"""Tabular labels with one row for each box: CSV, JSON Lines and pandas DataFrames."""
