"""`oocgbm predict`."""

import contextlib

import pyarrow as pa

from oocgbm.booster import Booster
from oocgbm.cli.arguments import Arguments
from oocgbm.cli.paths import check_paths
from oocgbm.cli.prediction_files import write_parquet, write_text
from oocgbm.files import atomic_output, check_writable
from oocgbm.locations import locate
from oocgbm.progress import log

# Lists, since Parquet keeps a record in memory for each column of each row group, and these may be 100,000 wide.
_LEAVES = pa.field("leaves", pa.list_(pa.int32()))
_CONTRIBUTIONS = pa.field("contributions", pa.list_(pa.float64()))


def run(arguments: Arguments) -> None:
    (model_file, data), params = arguments.inputs, arguments.params
    check_paths(arguments.inputs, [arguments.output])
    check_writable(output := locate(arguments.output, params))
    with atomic_output(output) as path:
        predictor = Booster(model_file=locate(model_file, params))._predictor_for(params)
        columns = predictor.question(params).columns
        with contextlib.closing(predictor.batches(data, params, with_ids=True)) as batches:
            if not arguments.output.lower().endswith(".parquet"):
                rows = write_text(batches, columns, path)
            elif params.predict_leaf_index or params.predict_contrib:
                rows = write_parquet(batches, columns, path, _CONTRIBUTIONS if params.predict_contrib else _LEAVES)
            else:
                rows = write_parquet(batches, columns, path)
    log.info("Wrote predictions for %s rows to %s", f"{rows:,}", arguments.output)
