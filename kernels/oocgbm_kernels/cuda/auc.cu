// Counts rows into buckets of score, gathers and sorts some of the buckets, and adds up the marks of an AUC.
// metric_records.py explains keys, tables of scores and marks.

#include "records.cuh"
#include "score_batch.cuh"
#include "score_keys.cuh"

enum Mark { TWICE_LOST, NOT_WON, PRECISION };

const double FULL_PRECISION = 1ll << 62;
const int SORTED_ROWS_PER_BLOCK = 2048;

struct ScoreBuckets {
  i64 size, low, high, shift;
  double origin, slope, negative_scale, positive_scale;
};

struct Tally {
  i64 rows, weight, lowest, highest;
};

struct Cursor {
  i64 next, stop;
};

struct LocatedRow {
  i64 key, weight;
  // This is twice the bucket, plus 1 for a positive row. It is -1 for a row that is not selected or in no bucket.
  int cell;
};

__device__ LocatedRow locate(const ScoreBatch& batch, const ScoreBuckets& buckets, int row) {
  if (!batch.has(row)) return {0, 0, -1};
  double score = batch.score(row);
  i64 key = key_of(score);
  if (key < buckets.low || key > buckets.high) return {key, 0, -1};
  int bucket = ((u64)key - (u64)buckets.low) >> buckets.shift;
  if (buckets.slope > 0.0) {
    double place = (score - buckets.origin) * buckets.slope;
    bucket = place < buckets.size ? (int)fmax(place, 0.0) : (int)buckets.size - 1;
  }
  bool is_positive = batch.labels[row] > 0.0;
  double scale = is_positive ? buckets.positive_scale : buckets.negative_scale;
  return {key, batch.weights ? (i64)(batch.weights[row] * scale + 0.5) : 0, 2 * bucket + is_positive};
}

extern "C" __global__ void count_scores(ScoreBatch batch, ScoreBuckets buckets, Tally* table) {
  FOR_GRID(row, batch.rows) {
    LocatedRow own = locate(batch, buckets, row);
    if (own.cell < 0) continue;
    Tally& tally = table[own.cell];
    atomic_add(&tally.rows, 1);
    atomic_add(&tally.weight, own.weight);
    // A stale value can only cause an atomic that was not needed.
    if (own.key < tally.lowest) atomicMin(&tally.lowest, own.key);
    if (own.key > tally.highest) atomicMax(&tally.highest, own.key);
  }
}

extern "C" __global__ void gather_scores(ScoreBatch batch, ScoreBuckets buckets, Cursor* cursors, i64* keys,
                                         i64* weights) {
  FOR_GRID(row, batch.rows) {
    LocatedRow own = locate(batch, buckets, row);
    if (own.cell < 0 || cursors[own.cell].stop < 0) continue;
    i64 place = atomicAdd((u64*)&cursors[own.cell].next, 1ull);
    if (place >= cursors[own.cell].stop) continue;
    keys[place] = own.key;
    if (weights) weights[place] = own.weight;
  }
}

// Returns how many of the `count` sorted `keys` are below `key`, or with `or_equal` not above it.
__device__ int count_below(const i64* keys, int count, i64 key, bool or_equal) {
  int below = 0;
  while (count > 0) {
    int half = count / 2;
    i64 other = keys[below + half];
    bool is_below = other < key || (or_equal && other == key);
    below += is_below ? half + 1 : 0;
    count = is_below ? count - half - 1 : half;
  }
  return below;
}

// Calls `work(row, segment)` for this thread's share of the gathered rows from `first` on. A segment is one class of one
// bucket, and has the rows from `starts[segment]` to `starts[segment + 1]`.
template <typename Work>
__device__ void for_gathered_rows(int first, const i64* starts, int segments, Work work) {
  first += blockIdx.x * SORTED_ROWS_PER_BLOCK;
  int stop = min(first + SORTED_ROWS_PER_BLOCK, (int)starts[segments]);
  int segment = count_below(starts, segments, first, true) - 1;
  for (int row = first + threadIdx.x; row < stop; row += blockDim.x) {
    while (starts[segment + 1] <= row) segment++;
    work(row, segment);
  }
}

// One step of a merge sort within each segment: pairs of sorted runs of `1 << run_bits` rows become one. Each thread
// finds its row's place by bisecting the other run. `sums` has each row's weight plus those before it in its run, so
// that the sort ends with each segment's running total.
extern "C" __global__ void merge_runs(const i64* __restrict__ starts, int segments, int run_bits,
                                      const i64* __restrict__ keys, const i64* __restrict__ sums,
                                      i64* __restrict__ merged_keys, i64* __restrict__ merged_sums) {
  for_gathered_rows(0, starts, segments, [&](int row, int segment) {
    int start = starts[segment], stop = starts[segment + 1], run = 1 << run_bits;
    int left = start + ((row - start) >> (run_bits + 1) << (run_bits + 1)), right = min(left + run, stop);
    bool is_right = row >= right;
    int other = is_right ? left : right, other_rows = is_right ? run : min(run, stop - right);
    int passed = count_below(keys + other, other_rows, keys[row], is_right);
    int place = (is_right ? row - run : row) + passed;
    merged_keys[place] = keys[row];
    if (sums) merged_sums[place] = sums[row] + (passed ? sums[other + passed - 1] : 0);
  });
}

// Adds each positive row's weight times its mark to `total`, which is four digits of 32 bits that may overflow.
extern "C" __global__ void sum_marks(const i64* __restrict__ starts, int buckets, const i64* __restrict__ keys,
                                     const i64* __restrict__ sums, const i64* __restrict__ upwards, int kind,
                                     double negative_unit, i64* total) {
  auto weight_of = [&](int start, int count) { return !sums ? (i64)count : count ? sums[start + count - 1] : 0ll; };
  i64 digits[4] = {};
  for_gathered_rows(starts[buckets], starts, 2 * buckets, [&](int row, int segment) {
    int bucket = segment - buckets, positives = starts[segment];
    int negatives = starts[bucket], count = starts[bucket + 1] - negatives;
    i64 key = keys[row], weight = weight_of(positives, row - positives + 1) - weight_of(positives, row - positives);
    if (!weight) return;
    i64 not_below = upwards[bucket] - weight_of(negatives, count_below(keys + negatives, count, key, false));
    i64 mark = not_below;
    if (kind == TWICE_LOST) {
      mark += upwards[bucket] - weight_of(negatives, count_below(keys + negatives, count, key, true));
    } else if (kind == PRECISION) {
      double hits = upwards[segment] - weight_of(positives, count_below(keys + positives, row - positives, key, false));
      mark = (i64)(hits / (hits + not_below * negative_unit) * FULL_PRECISION);
    }
    add_product(digits, weight, mark);
  });
  for (int digit = 0; digit < 4; digit++) add_block_sum(total + digit, digits[digit]);
}
