"""The public calls and types: a thin facade above the plain ones."""
