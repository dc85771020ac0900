"""The bottom layer: trees, numbers, argument checks and the private parts of torch."""
