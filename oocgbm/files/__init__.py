"""Finds the user's files, writes outputs safely, and keeps `cache_dir`.

Start with `output`, through which every output is written whole or not at all. `origins` decides what an output may
replace and who may read it, and `locations` turns paths and URLs into files and stores.
"""
