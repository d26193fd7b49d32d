"""What a store and its models record of the features that are variants: to match another cohort, and for maps."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from oocgbm.model.loci import Loci
from oocgbm_storage.names import Names

# PLINK 2 and VCF write a point for an allele that they have not seen, and PLINK 1 a zero.
UNKNOWN_ALLELE = "."
UNKNOWN_ALLELES = (UNKNOWN_ALLELE, "0")
_DIGIT_0 = ord("0")


@dataclasses.dataclass(frozen=True, eq=False)
class VariantRecord:
    """The `features` that count an allele, ascending. The other arrays have an item for each of those."""

    features: np.ndarray
    other_alleles: Names
    percents: np.ndarray  # uint8: the counted allele's frequency, rounded down to at most 99
    commonest: np.ndarray  # uint8: the number of copies that most samples have
    loci: Loci
    samples: int  # that the frequencies were measured on

    @classmethod
    def parse(cls, fields: Mapping[str, Any], features: np.ndarray) -> Self:
        """Return the record that `to_json` gave `fields` for, or raise ValueError."""
        text = np.frombuffer(fields["other_alleles"].encode(), np.uint8)
        spaces = np.flatnonzero(text == ord(" "))
        offsets = np.r_[0, spaces - np.arange(len(spaces)), len(text) - len(spaces)]
        alleles, samples = Names.from_utf8(text[text != ord(" ")], offsets), fields["samples"]
        digits, commonest = (
            np.frombuffer(fields[key].encode(), np.uint8) - _DIGIT_0 for key in ("percents", "commonest")
        )
        loci = Loci.parse(fields)
        has_lengths = len(features) == len(loci.positions) == len(alleles) == len(commonest) == len(digits) / 2
        if not has_lengths or digits.max() > 9 or commonest.max() > 2 or type(samples) is not int or samples < 1:
            raise ValueError
        return cls(features, alleles, 10 * digits[::2] + digits[1::2], commonest, loci, samples)

    def to_json(self) -> dict[str, Any]:
        """Return all but the `features`, with each long array as one string."""
        text, offsets = self.other_alleles.utf8()
        return {
            "other_alleles": np.insert(text, offsets[1:-1], ord(" ")).tobytes().decode(),
            "percents": _as_digits(np.column_stack(np.divmod(self.percents, 10))),
            "commonest": _as_digits(self.commonest),
            **self.loci.to_json(),
            "samples": self.samples,
        }

    @classmethod
    def join(cls, records: Sequence[tuple[int, Self]]) -> Self | None:
        """Return one record for stores side by side. Each of `records` comes with the number of its first feature."""
        if not records:
            return None
        return cls(
            np.concatenate([first + record.features for first, record in records]),
            Names.join([record.other_alleles for _, record in records]),
            np.concatenate([record.percents for _, record in records]),
            np.concatenate([record.commonest for _, record in records]),
            Loci.join([record.loci for _, record in records]),
            min(record.samples for _, record in records),
        )

    def places_of(self, features: np.ndarray) -> np.ndarray:
        """Return the index of each of `features` in this record's arrays, or -1 if it is no variant."""
        places = np.minimum(self.features.searchsorted(features), len(self.features) - 1)
        return np.where(self.features[places] == features, places, -1)

    def frequencies(self, places: np.ndarray) -> np.ndarray:
        """Return the counted allele's frequency at each of `places`, to within half a percent."""
        return (self.percents[places] + 0.5) / 100

    def renumbered(self, old: np.ndarray, new: np.ndarray) -> Self | None:
        """Return the record of only the features `old`, in which `old[i]` has the number `new[i]`. None if empty."""
        places = self.places_of(old)
        order = np.flatnonzero(places >= 0)
        order = order[np.argsort(new[order], kind="stable")]
        if not len(places := places[order]):
            return None
        arrays = self.other_alleles.take(places), self.percents[places], self.commonest[places]
        return type(self)(new[order], *arrays, self.loci.take(places), self.samples)


def _as_digits(numbers: np.ndarray) -> str:
    return (numbers.astype(np.uint8) + _DIGIT_0).tobytes().decode()
