"""`oocgbm rewrite`: makes a compact copy of a store, or of some of its rows and features, in the current format."""

from oocgbm.cli.arguments import Arguments
from oocgbm.datasets.rewriting import rewrite_store
from oocgbm.runtime.progress import log
from oocgbm.runtime.resources import format_bytes


def run(arguments: Arguments) -> None:
    (path,) = arguments.inputs
    store = rewrite_store(path, arguments.output, arguments.params)
    shape = f"{store.rows:,} rows of {len(store.features):,} features"
    log.info("Wrote %s to %s: %s of bins", shape, arguments.output, format_bytes(store.nbytes))
