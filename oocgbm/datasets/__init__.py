"""What a `Dataset` is made of: its arguments, its store, and the columns and rows that a run chooses there."""
