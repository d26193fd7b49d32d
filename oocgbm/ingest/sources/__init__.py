"""Whatever a user hands over, as a `Source`. The readers of the formats are in `text` and `typed`."""
