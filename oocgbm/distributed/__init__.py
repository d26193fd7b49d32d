"""Training on a cluster: actors around the same trainer, and the client that steers them."""
