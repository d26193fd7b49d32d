"""Which column is the label, which are features, and how columns are found by name."""
