"""Long inner loops in bounded memory."""
