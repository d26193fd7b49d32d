"""Applies a model to tables and stores, in this process or on a cluster, to give scores, leaves or SHAP values.

Start at `predictor.py`, which chooses the route for the data. `kinds.py` defines what is computed for each row.
"""
