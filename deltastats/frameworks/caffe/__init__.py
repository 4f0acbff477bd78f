"""Caffe SSD."""
