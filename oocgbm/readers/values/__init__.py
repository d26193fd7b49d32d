"""What cells mean, by the same rules in every format: numbers, dates, missing values and names of categories.

Start at `strings` for text, and at `arrow_columns` for typed columns.
"""
