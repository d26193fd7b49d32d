"""The rules for the bins of each feature, which `oocgbm.binning.feature_bins` applies.

Start at `bin_rule`, which places edges by the `sample`, and `categories`. `growth_rule` serves appended rows.
`row_picker` and `fullest_rows` decide which rows are sampled, and `commonest_bins` measures which features are sparse.
"""
