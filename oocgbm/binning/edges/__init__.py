"""The rules for the bins of each feature, which `oocgbm.binning.feature_bins` applies.

Start at `bin_rule`, which places edges by the `sample`, and `categories`. `growth_rule` serves appended rows.
"""
