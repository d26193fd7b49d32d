"""One boosting round on one device: gradients, trees, scores and metrics.

Start at `model_spec`, which says what a run trains, and then `trainer`. `engine` allocates what the trainer works on.
"""
