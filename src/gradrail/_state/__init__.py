"""What is done with a state between steps: metrics, averages, checkpoints and migrations."""
