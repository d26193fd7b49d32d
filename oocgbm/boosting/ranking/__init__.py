"""Learning to rank: queries and their folds, the lambdarank objective, and the ndcg and map metrics."""
