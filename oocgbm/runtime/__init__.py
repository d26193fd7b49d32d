"""Services that any part of a run may use, and that know nothing of tables or trees.

Start with `progress`, which has the log and the counts of work that `watchdog` and `stopping` rely on. `resources` and
`devices` say what the machine offers, `calls` runs work in parallel, and `team` joins a cluster's workers.
"""
