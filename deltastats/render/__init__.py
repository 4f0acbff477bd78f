"""Render results as text, tables, pages and plots: one module for each output format."""
