"""Which files a path, folder or glob stands for, and the columns that the names of their folders add.

Start at `paths.find_files`.
"""
