"""`oocgbm predict`: writes the predictions of a model, or of a folder of them, for a store or for files."""

import contextlib

import pyarrow as pa

from oocgbm.cli.arguments import Arguments, check_inputs
from oocgbm.errors import InputError
from oocgbm.files.locations import locate
from oocgbm.files.origins import origins_of_data, origins_of_files
from oocgbm.files.output import atomic_output, check_writable
from oocgbm.files.shard_names import ALL_SUFFIXES, SUFFIXES
from oocgbm.model.text_reader import read_model
from oocgbm.prediction.model_folder import SUMMARY_NAME, ManyPredictor, model_files
from oocgbm.prediction.output_files import write_predictions
from oocgbm.prediction.predictor import Predictor
from oocgbm.runtime.progress import log

# Leaves and contributions may be 100,000 values wide, so each is one list column: Parquet's writer keeps a record in
# memory for each column of each row group.
_LEAVES = pa.field("leaves", pa.list_(pa.int32()))
_CONTRIBUTIONS = pa.field("contributions", pa.list_(pa.float64()))


def run(arguments: Arguments) -> None:
    (model_file, data), params = arguments.inputs, arguments.params
    check_inputs(model_file, data)
    # Raw scores may be written to DATA.init: that file is meant to hold them, and `predict` does not read it.
    scores = SUFFIXES["init_score"] if params.predict_raw_score else None
    origins = origins_of_data(data, tuple(suffix for suffix in ALL_SUFFIXES if suffix != scores))
    source = locate(model_file, params)
    files = model_files(source) if source.is_dir() else {}
    read = [*files.values(), source / SUMMARY_NAME] if files else [model_file]
    origins |= origins_of_files(*read, *params.join) | origins_of_files(params.config).without_access()
    try:
        check_writable(output := locate(arguments.output, params), origins)
    except InputError as refusal:
        if not scores and arguments.output.endswith(SUFFIXES["init_score"]):
            refusal.add_note("To write initial scores, give raw_score=true")
        raise
    with atomic_output(output, origins) as path:
        rounds = params.start_iteration_predict, params.num_iteration_predict
        models = {name: read_model(file).select_rounds(*rounds) for name, file in (files or {"": source}).items()}
        predictor = ManyPredictor(models) if files else Predictor(models[""])
        header = predictor.column_names if isinstance(predictor, ManyPredictor) else ()
        columns = predictor.kind_for(params).columns
        with contextlib.closing(predictor.batches(data, params, with_ids=True)) as batches:
            as_list = _CONTRIBUTIONS if params.predict_contrib else _LEAVES if params.predict_leaf_index else None
            rows = write_predictions(batches, columns, arguments.output, path, as_list, header)
    log.info("Wrote predictions for %s rows to %s", f"{rows:,}", arguments.output)
