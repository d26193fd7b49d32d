"""`oocgbm bin`: bins files into a new store, or appends them to one."""

from oocgbm.binning.build import bin_source
from oocgbm.cli.arguments import Arguments, check_inputs
from oocgbm.runtime.progress import log
from oocgbm.runtime.resources import format_bytes


def run(arguments: Arguments) -> None:
    check_inputs(*arguments.inputs, arguments.params.reference, arguments.params.input_model)
    store = bin_source(arguments.inputs, arguments.output, arguments.params)
    shape = f"{store.rows:,} rows of {len(store.features):,} features"
    outcome = f"{arguments.output} has {shape}" if arguments.params.append else f"Wrote {shape} to {arguments.output}"
    log.info("%s: %s of bins", outcome, format_bytes(store.nbytes))
