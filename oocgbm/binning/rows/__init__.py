"""The *row columns*, which are stored but not binned: labels, weights, initial scores, queries and kept columns.

Start at `row_columns`, which takes them from each batch. They wait in a `row_log` until `row_table` writes them.
"""
