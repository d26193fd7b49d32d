"""Decides how a run will go, before it reads or allocates anything. Start at `design`.

`design` finds the budgets, chooses the mode for a `workload`, and has `planner` divide the memory. `forecast` predicts
the time from the machine's `rates`, and `shares` divides a store among workers.
"""
