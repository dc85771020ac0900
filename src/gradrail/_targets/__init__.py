"""The targets that run programs, and the choice among them."""
