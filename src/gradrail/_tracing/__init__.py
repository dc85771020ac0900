"""Stand-ins for the leaves, with which rules are traced into programs."""
