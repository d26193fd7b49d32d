"""Routes rows, builds histograms and finds splits, in one sweep over the bins. Start at `finder`, then `scanner`."""
