"""Matterport's Mask R-CNN."""
