"""A run's stores, labels, queries and folds, read-only. Start at `sets`."""
