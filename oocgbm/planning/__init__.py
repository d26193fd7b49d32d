"""Chooses the mode, divides the memory and forecasts the time. Start at `design`."""
