"""`oocgbm bin`."""

from oocgbm.cli.arguments import Arguments
from oocgbm.cli.paths import check_paths
from oocgbm.ingest import build_store


def run(arguments: Arguments) -> None:
    check_paths([*arguments.inputs, arguments.params.reference], [arguments.output])
    build_store(arguments.inputs, arguments.output, arguments.params)
