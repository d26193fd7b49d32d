"""`oocgbm importance`: writes a ranked table of each feature's splits and gain, and with data its mean |SHAP|."""

from oocgbm.cli.arguments import Arguments, check_inputs
from oocgbm.files.locations import locate
from oocgbm.files.origins import origins_of_data, origins_of_files
from oocgbm.files.output import atomic_output, check_writable
from oocgbm.inspection.importance_table import importance_tables, write_tables
from oocgbm.model.text_reader import read_model
from oocgbm.prediction.predictor import Predictor
from oocgbm.runtime.progress import log


def run(arguments: Arguments) -> None:
    (model_file, *data), params = arguments.inputs, arguments.params
    check_inputs(*arguments.inputs)
    origins = origins_of_files(model_file, *params.join)
    if data:
        origins |= origins_of_data(data[0])
    else:
        params.refuse(["rows", "join"], "`oocgbm importance` without DATA")
    check_writable(output := locate(arguments.output, params), origins)
    model = read_model(locate(model_file, params))
    model = model.select_rounds(params.start_iteration_predict, params.num_iteration_predict)
    shap = Predictor(model).mean_contributions(data[0], params) if data else None
    with atomic_output(output, origins) as path:
        write_tables(importance_tables(model, shap), arguments.output, path)
    log.info("Wrote the importance of %s features to %s", f"{len(model.feature_names):,}", arguments.output)
