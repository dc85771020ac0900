"""Every formula. These files import only `gradrail.toolkit` and each other."""
