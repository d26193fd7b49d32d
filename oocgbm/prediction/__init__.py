"""Applies a model to tables and stores, here or on a cluster, to give scores, leaves or contributions.

Start at `predictor.py`, which chooses the route for the data. `kinds.py` defines what is computed for each row.
"""
