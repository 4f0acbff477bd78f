"""Readers of ground truth and proposals, giving flat arrays."""
