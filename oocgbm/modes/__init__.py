"""The *modes*, which are the ways of growing a round's trees.

Start at `plain`, which scans the store for each level of the trees. `look_ahead` grows the same trees in fewer scans,
and `working_sets` grows many trees on some of the features or rows between scans.
"""
