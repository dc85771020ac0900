"""A tree of updates as one object: its norms, on one rank or many, and its rewriting."""
