"""Run a checkpoint's model to get the boxes that enter each RoI stage.

A framework supplies only the network. Augmentation, matching and sampling follow the recipe, in
the engine. Only `layers` and the three framework modules import torch.
"""
