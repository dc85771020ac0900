"""What every transformation is made of, and how one `update` runs."""
