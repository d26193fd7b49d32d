"""Learning to rank: the lambdarank objective and the ndcg and map metrics, computed on the host a query at a time."""
