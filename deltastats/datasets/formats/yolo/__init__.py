"""YOLO and Darknet: one text file for each image, with one object in each row.

    data.yaml                  train: images/train
                               names: [cat, dog]
    images/train/a.jpg
    labels/train/a.txt         0 0.5 0.5 0.2 0.1            class, cx, cy, w, h, normalized
                               1 0.1 0.5 0.3 0.2 0.6 0.9    class, polygon

`config` reads data.yaml, Darknet's .data file and class names; `file_roles` classifies text
files; `layout` finds the files of a split; `labels` parses their rows; `polygons` checks
that rows of more than four numbers are polygons.
"""
