"""The two passes over the input: the first samples rows and counts categories, and the second writes the bins.

Start at `reading`, which `first_pass` and `second_pass` share. `whole_passes` runs the two in one go, and
`piece_passes` runs them as tasks that a killed run need not repeat.
"""
