"""Detectron2: the config reader, the exporter and the recording hooks."""
