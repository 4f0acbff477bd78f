"""Match ground truth to anchors or proposals, and stream the resulting regression targets.

A reference box is an anchor or a proposal. In array shapes, V is the number of augmented images,
N the number of ground-truth boxes in them, and P the number of pairs or positives.
"""
