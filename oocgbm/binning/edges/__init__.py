"""Decides the bins of each feature: edges from the `sample`, and categories from the `category_counts`.

Start at `feature_bins`, which applies `bin_rule` and `category_rule`. `growth_rule` adds bins for appended rows.
"""
