"""Reads LightGBM's binary Dataset. It holds bins and not values, so it is no `Source`: binning copies it into a store.

Start at `binary_file`. A file is a `header`, the labels, and the `groups` of features, each in a section of its own.
`fields` reads them in the way of each version. `features` makes the feature table, `columns` reads the bins in batches,
and `decoding` has the loops that undo LightGBM's bundles and encodings.
"""
