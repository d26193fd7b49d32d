"""What the reader of a format of genotypes returns."""

from collections.abc import Sequence
from typing import NamedTuple

from oocgbm.errors import InputError
from oocgbm.readers.by_feature.matrix import FeatureMatrix
from oocgbm.readers.genotypes.samples import Samples
from oocgbm.readers.genotypes.variants import Variants
from oocgbm_storage.locations import Location


class GenotypeFile(NamedTuple):
    """One open file, or a set such as .bed, .bim and .fam. `matrix` has a column for each of the `variants`."""

    matrix: FeatureMatrix
    variants: Variants
    samples: Samples
    label: str | None  # the samples' phenotype, if they have exactly one


def find_companion(path: Location, suffixes: Sequence[str], content: str) -> Location:
    """Return the file beside `path` that has the first of `suffixes` in place of its own. It lists the `content`."""
    for suffix in suffixes:
        if (companion := path.with_suffix(suffix)).is_file():
            return companion
    raise InputError(f"{path} needs the list of its {content}, {path.with_suffix(suffixes[0]).name}, beside it")
