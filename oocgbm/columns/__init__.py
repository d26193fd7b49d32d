"""Decides what each column of a table is for, and checks that later tables have the columns that training saw.

Start at `roles` for new data, `reference_roles` for data that goes with a store, `model_input` for a table to predict,
and `store_forest` for a model that is applied to a store.
"""
