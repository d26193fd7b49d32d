"""Text files: CSV, TSV and their relatives, and LibSVM."""
