"""The built-in transformations, one file for each family."""
