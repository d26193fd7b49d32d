"""More rows or columns for a finished store."""
