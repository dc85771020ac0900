"""Optimizers, which are only chains, and schedules."""
