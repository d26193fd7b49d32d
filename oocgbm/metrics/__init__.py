"""LightGBM's metrics, computed in bounded memory on the device that has the scores. Start at `evaluate`.

To add a metric, name it in `params/kinds.py`. If it is a mean over rows, give it a `RowLoss`, write that in
`row_losses.py` and `row_losses.cu` of the kernels, and list it in `evaluate`. Otherwise give it a module, as `auc` has,
and a case in `evaluate_metrics`. Its parameters, and the objectives and labels that it needs, go in `settings`.
"""
