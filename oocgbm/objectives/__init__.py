"""The losses and their initial scores. Start at `objective`."""
