"""Turns batches of rows into a store. Start at `build`."""
