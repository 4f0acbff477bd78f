"""Format-independent sentences and tables. Each output format escapes and lays them out."""
