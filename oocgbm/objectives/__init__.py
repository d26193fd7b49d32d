"""The losses that training minimises, and the initial scores. Start at `objective`.

Adding an objective touches these places:

1. `params/kinds.py` names it and its default metric, and `params/table.py` declares its parameters.
2. `objective._LOSSES` maps the name to a `Loss` and its parameter. `Objective.check_labels` limits its labels.
3. `baseline._score_of_mean` gives its initial score, unless that is the mean label.
4. In `oocgbm_kernels`, a new `Loss` goes in `records.py`, and its gradient and hessian in both `cpu/gradients.py` and
   `cuda/gradients.cu`, which must agree bit for bit. A loss whose gradient needs other rows is instead a
   `scan.row_tables.CoupledLoss`, as `boosting/lambdarank_rows.py` is, and `boosting/engine.py` chooses it.
5. `model/outputs.py` turns its raw scores into predictions.
"""
