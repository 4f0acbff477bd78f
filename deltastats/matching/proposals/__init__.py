"""Reading and validating the proposal file of an RoI stage."""
