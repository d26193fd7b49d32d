// Gathers rows by score, and weighs the pairs in which the event has the higher one. cpu/concordance.py gives the same
// integers in another way.

#include "records.cuh"
#include "outcomes.cuh"
#include "score_batch.cuh"
#include "score_keys.cuh"

enum Line { KEYS, OUTCOMES, WEIGHTS };

// `gathered` has three lines of `room` rows. Rows that do not fit are still weighed and counted.
extern "C" __global__ void gather_outcomes(ScoreBatch batch, i64 low, i64 high, double scale, i64 outcomes,
                                           i64* by_outcome, i64* count, i64* gathered, i64 room) {
  i64 of_last_outcome = 0;
  FOR_GRID(row, batch.rows) {
    i64 key = key_of(batch.score(row));
    if (!batch.has(row) || key < low || key > high) continue;
    i64 outcome = outcome_of(batch.labels[row], outcomes);
    i64 weight = batch.weights ? (i64)(batch.weights[row] * scale + 0.5) : 1;
    if (outcome == outcomes - 1) {
      of_last_outcome += weight;
    } else {
      atomic_add(by_outcome + outcome, weight);
    }
    i64 place = atomicAdd((u64*)count, 1ull);
    if (place >= room) continue;
    gathered[KEYS * room + place] = key;
    gathered[OUTCOMES * room + place] = outcome;
    gathered[WEIGHTS * room + place] = weight;
  }
  add_block_sum(by_outcome + outcomes - 1, of_last_outcome);
}

// A sorted run of gathered rows. `sums` has each row's weight plus those before it in the run.
struct Run {
  const i64 *keys, *outcomes, *sums;
  int rows;

  // Returns how many rows sort before one with this key and outcome, or with `or_equal` not after it.
  __device__ int count_before(i64 key, i64 outcome, bool by_outcome, bool or_equal) const {
    int before = 0;
    for (int count = rows; count > 0;) {
      int half = count / 2, other = before + half;
      bool is_before = by_outcome && outcomes[other] != outcome ? outcomes[other] < outcome
                                                                : keys[other] < key || (or_equal && keys[other] == key);
      before += is_before ? half + 1 : 0;
      count = is_before ? count - half - 1 : half;
    }
    return before;
  }

  __device__ i64 weight_of_first(int count) const { return count ? sums[count - 1] : 0; }
};

// One step of a merge sort: pairs of sorted runs of `1 << run_bits` rows become one. Each pair of rows meets in exactly
// one step, where an event of the left run adds its weight times that of some rows of the right run to `total`.
//
// The rows are first sorted `by_outcome`, and then by key. That counts the pairs that are equal in both. A second sort,
// by key alone, counts twice the later rows with a lower key, and once those with the same. Rows of one outcome are in
// order already, so they add only what the first sort counted. A sort's last step leaves plain weights.
extern "C" __global__ void merge_and_weigh(const i64* __restrict__ from, i64* __restrict__ to, i64 room, int rows,
                                           int run_bits, int by_outcome, i64* total) {
  const i64 *keys = from + KEYS * room, *outcomes = from + OUTCOMES * room, *sums = from + WEIGHTS * room;
  int run = 1 << run_bits;
  i64 digits[4] = {};
  FOR_GRID(row, rows) {
    int left = row >> (run_bits + 1) << (run_bits + 1), right = min(left + run, rows);
    bool is_right = row >= right;
    int first = is_right ? left : right;
    Run other = {keys + first, outcomes + first, sums + first, is_right ? run : min(run, rows - right)};
    i64 key = keys[row], outcome = outcomes[row], weight = sums[row] - ((row & (run - 1)) ? sums[row - 1] : 0);
    int passed = other.count_before(key, outcome, by_outcome, is_right), place = (is_right ? row - run : row) + passed;
    i64 before = other.weight_of_first(passed);
    to[KEYS * room + place] = key;
    to[OUTCOMES * room + place] = outcome;
    to[WEIGHTS * room + place] = 2 * run >= rows ? weight : sums[row] + before;
    if (is_right || (outcome & 1)) continue;
    i64 not_after = other.weight_of_first(other.count_before(key, outcome, by_outcome, true));
    add_product(digits, weight, by_outcome ? not_after - before : not_after + before);
  }
  for (int digit = 0; digit < 4; digit++) add_block_sum(total + 4 * by_outcome + digit, digits[digit]);
}
