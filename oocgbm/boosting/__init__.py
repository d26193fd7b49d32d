"""The grower, objectives, metrics, sampling and the boosting loop."""
