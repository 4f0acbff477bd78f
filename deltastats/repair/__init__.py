"""The repairs behind `fix`, which produce a COCO copy that the selected data loader accepts."""
