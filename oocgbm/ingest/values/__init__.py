"""What strings mean, in a text file and in a typed column alike."""
