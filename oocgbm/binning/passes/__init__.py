"""The two readings of the input: in one go, or as tasks over pieces that a killed run need not repeat."""
