"""Paths, outputs that appear whole or not at all, and the cache folder."""
