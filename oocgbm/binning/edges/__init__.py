"""From a sample and counts to the bin edges and categories of each feature."""
