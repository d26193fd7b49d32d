"""LightGBM's metrics, computed on the host in bounded memory. Start at `evaluate`.

To add a metric, name it in `params/kinds.py`. If it is a mean over rows, add each row's loss to `ROW_LOSSES` in
`row_losses`; otherwise give it a module, as `auc` has, and an entry in `evaluate_metrics`. Its parameters, and the
objectives and labels that it needs, go in `settings`.
"""
