"""The memory plan, the tile cache and the pagers of bins and row state."""
