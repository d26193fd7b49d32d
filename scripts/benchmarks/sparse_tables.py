"""The sparse tables that the benchmarks train on: generated ones, and the counts of words in real texts."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import scipy.sparse

_DRAWS, _BATCH_ROWS, _USEFUL = 100, 20_000, 2_000

Table = tuple[scipy.sparse.csr_matrix, np.ndarray]


@dataclass(frozen=True)
class SparseWorkload:
    """Each row draws a column 100 times, log-uniformly, as words are. The commonest columns decide a noisy label.

    `values` is one of:

    - "counts": how often the row drew the column;
    - "floats": a random number in place of each count;
    - "distinct": random counts, and a repeated draw moves to the next free column, so that a row has 100 entries.
    """

    rows: int
    features: int
    values: str
    seed: int = 0

    @property
    def batches(self) -> range:
        return range(-(-self.rows // _BATCH_ROWS))

    def batch(self, index: int) -> Table:
        random, rows = np.random.default_rng([self.seed, index]), min(_BATCH_ROWS, self.rows - index * _BATCH_ROWS)
        span = self.features - _DRAWS * (self.values == "distinct")
        ranks = np.sort(((span + 1) ** random.random((rows, _DRAWS))).astype(np.int32) - 1)
        if self.values == "distinct":
            steps = np.arange(_DRAWS, dtype=np.int32)
            ranks = np.maximum.accumulate(ranks - steps, axis=1) + steps
        starts = np.arange(rows + 1, dtype=np.int32) * _DRAWS
        X = scipy.sparse.csr_matrix((np.ones(ranks.size, np.float32), ranks.ravel(), starts), (rows, self.features))
        X.sum_duplicates()
        if self.values == "floats":
            X.data = 2 - 2 * random.random(X.nnz, np.float32)
        elif self.values == "distinct":
            X.data = random.geometric(0.8, X.nnz).astype(np.float32)
        useful = X[:, :_USEFUL]
        signal = useful @ np.random.default_rng(0).normal(size=useful.shape[1])
        y = (signal - np.median(signal)) / 3 + random.logistic(size=rows) > 0
        return X, y.astype(np.float32)

    def table(self) -> Table:
        with ThreadPoolExecutor() as pool:
            matrices, labels = zip(*pool.map(self.batch, self.batches), strict=True)
        return scipy.sparse.vstack(matrices, "csr"), np.concatenate(labels)

    def save_batches(self, folder: Path) -> list[Path]:
        """Writes a file for each batch, which `load_batch` reads in next to no time."""

        def save(index: int) -> Path:
            (X, y), path = self.batch(index), folder / f"batch-{index}.npz"
            np.savez(path, data=X.data, indices=X.indices, indptr=X.indptr, shape=X.shape, y=y)
            return path

        with ThreadPoolExecutor() as pool:
            return list(pool.map(save, self.batches))


def load_batch(path: Path) -> Table:
    with np.load(path) as file:
        return scipy.sparse.csr_matrix((file["data"], file["indices"], file["indptr"]), tuple(file["shape"])), file["y"]


def count_words(corpus: Path) -> Table:
    """The counts of every word and pair of words in each text. A text's label is the number of its folder."""
    from sklearn.datasets import load_files
    from sklearn.feature_extraction.text import CountVectorizer

    texts = load_files(corpus, encoding="utf-8", decode_error="replace")
    return CountVectorizer(ngram_range=(1, 2), dtype=np.float32).fit_transform(texts.data), texts.target
