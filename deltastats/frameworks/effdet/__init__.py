"""effdet."""
