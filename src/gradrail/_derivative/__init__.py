"""A step that writes only to new tensors, its derivative, and the autograd node for both."""
