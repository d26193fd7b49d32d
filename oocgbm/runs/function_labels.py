"""A user's objective or metric must see the labels that the predictions are for, also where a run renumbers them."""

import functools
from collections.abc import Sequence

from oocgbm.boosting.model_spec import Setup
from oocgbm.boosting.training_protocol import Probe
from oocgbm.datasets.dataset import Dataset, Subset
from oocgbm.runs.session import Evaluation


def with_labels_of_run(evaluation: Evaluation, setup: Setup, datasets: Sequence[Dataset]) -> Evaluation:
    """`datasets` are those of `setup`. A validation set among them may have skipped the rows without a label."""

    @functools.cache
    def dataset_of(probe: Probe) -> Dataset:
        data = datasets[probe.validation] if probe.validation else evaluation.functions.dataset_of(probe)
        if (renumbering := setup.renumberings[probe.validation]) is None:
            return data
        return Subset(data, data._rows_in_store).set_label(renumbering(data._read_whole("label")))

    return evaluation._replace(functions=evaluation.functions._replace(dataset_of=dataset_of))
