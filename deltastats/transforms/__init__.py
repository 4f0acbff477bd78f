"""From a Dataset to the network's input: data loader filters, augmentation and resizing.

Only box coordinates and image sizes are transformed; no pixels are read. In array shapes, V is
the number of augmented images and N is the number of boxes in them.
"""
