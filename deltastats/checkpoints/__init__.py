"""Read and write model checkpoints as data. No module here imports torch or runs pickled code."""
