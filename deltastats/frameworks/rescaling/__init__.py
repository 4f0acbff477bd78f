"""Convert trained regression layers to other box coder weights and means."""
