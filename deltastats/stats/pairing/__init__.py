"""The diff of two versions of a dataset, by image and by box."""
