"""The losses that training minimises, and the initial scores. Start at `objective`.

To add an objective:

1. In `params/kinds.py`, add its name to `OBJECTIVE`, and to `_METRIC` as an alias of its default metric.
   Declare its parameter, if it has one, in `params/table.py`; every model will
   record it, which `tests/params/test_parsing.py` compares with LightGBM. Run `scripts/write_parameter_reference.py`.
2. In `objective.py`, map the name to a `Loss` and to that one parameter, and limit its labels in `check_labels`. List
   it in `LOG_LINK_LOSSES` if its scores are logarithms, and in `Objective.quantile` if its leaves are quantiles.
3. Give its initial score in `baseline.py`, unless that is the mean label.
4. In `oocgbm_kernels`, add the `Loss` to `records.py` and to the enum in `cuda/gradients.cu`. Write its gradient there
   and in `cpu/gradients.py`, with the same operations, and its formula in `tests/kernels/test_gradients.py`. A
   missing branch falls through to another loss, which only that test shows.
5. Turn its raw scores into predictions in `model/outputs.py`, and describe it in docs/objectives.md. LightGBM loads
   only models whose `Objective.text` it knows.

A loss whose gradient needs other rows skips step 4. It is a `CoupledLoss`, as lambdarank is, and
`boosting/engine.py` chooses it. A new kind of classifier must also be named wherever "multiclassova" or "binary"
is, and parameters that an objective cannot work with are refused in `params/parsing.py`.
"""
