"""`oocgbm verify`: checks every file of a store against its checksums."""

from oocgbm.cli.arguments import Arguments
from oocgbm.files.locations import locate
from oocgbm.runtime.progress import printable, task
from oocgbm.runtime.resources import format_bytes, thread_count
from oocgbm_storage import Store


def run(arguments: Arguments) -> None:
    (path,) = arguments.inputs
    store = Store.open(locate(path, arguments.params))
    with task("Verifying", store.nbytes, "bytes") as bar:
        problems = store.verify(on_bytes=bar.advance, threads=thread_count(arguments.params))
    if problems:
        raise ExceptionGroup(f"{path} is damaged", problems)
    print(f"{printable(path)} is intact: {store.rows:,} rows, {format_bytes(store.nbytes)} of bins")
