"""Out-of-core GPU training of gradient-boosted trees."""
