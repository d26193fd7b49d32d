"""Tables whose files hold a feature at a time, as genotypes and transposed tables do.

Start at `matrix`, which says what such a format implements. `table` makes a `Source` of it, which binning reads a range
of features at a time, and prediction a range of rows. A format that can only be read from its start goes through a
`spool`, as the tables of `transposed` do.
"""
