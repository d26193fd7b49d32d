"""Gives each column its role, and matches a table's columns to a model or a store."""
