"""Applies a model to tables and stores, here or on a cluster: scores, leaves and contributions."""
