"""Reading a detector's results, and finding the images and classes that they refer to."""
