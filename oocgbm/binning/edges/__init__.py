"""Decides the bins of each feature. Start at `feature_bins`.

Edges come from the `sample` by `bin_rule`, and `categories` from exact counts. `growth_rule` serves appended rows.
"""
