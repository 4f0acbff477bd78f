"""The report schema and its migrations, and building, comparing and checking reports."""
