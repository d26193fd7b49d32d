"""Adds rows or columns to a finished store. Start at `append`."""
