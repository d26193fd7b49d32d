"""Readers of everything whose columns have types: binary files and tables in memory."""
