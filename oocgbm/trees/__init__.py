"""Grows trees from the answers of a `SplitFinder`. Nothing here knows where the bins are. Start at `grower`."""
