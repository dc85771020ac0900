"""A step as a small program, which knows nothing of the rules that it was traced from."""
