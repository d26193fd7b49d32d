"""Turns files and arrays into batches of rows. Start at `source`."""
