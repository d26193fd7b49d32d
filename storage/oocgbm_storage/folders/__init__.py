"""Gives a store the same file operations on a disk (`local`), at a URL (`remote`) and through a cache (`cached`).

Start with `base`, which defines the operations.
"""
