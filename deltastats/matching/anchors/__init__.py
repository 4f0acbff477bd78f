"""Anchor generation, and the sparse search for the anchors that overlap a box."""
