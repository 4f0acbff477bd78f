"""All that is known of each framework: its config, its hooks and its snippet."""
