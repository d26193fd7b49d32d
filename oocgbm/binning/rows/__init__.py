"""What belongs to a row and is not binned: labels, weights, initial scores, queries and kept columns."""
