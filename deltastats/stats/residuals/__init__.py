"""The residuals of a trained detector: its bias and spread, their cause, and suspect labels."""
