"""The ways of growing trees: `plain`, `look_ahead` and `working_sets`."""
