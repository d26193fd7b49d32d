"""Reads and writes files on object stores and other fsspec file systems.

Start with `path`, whose `RemotePath` stands in for `pathlib.Path`. Every request goes through `connection`.
"""
