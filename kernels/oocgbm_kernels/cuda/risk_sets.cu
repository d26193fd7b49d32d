// Sums of risks by rank, and Cox's gradients. Every step repeats cpu/risk_sets.py operation for operation.

#include "records.cuh"
#include "outcomes.cuh"
#include "portable_math.cuh"
#include "score_batch.cuh"

const double LARGEST_SCORE = 300.0, LARGEST_TERM = 1e300;
const int EXPONENT_OF_HALF = 1022;

__device__ double weight_of(const ScoreBatch& batch, int row) {
  return !batch.has(row) ? 0.0 : batch.weights ? batch.weights[row] : 1.0;
}

__device__ double weighted_risk(const ScoreBatch& batch, int row, double weight) {
  double score = batch.score(row);
  return weight * portable_exp(score > LARGEST_SCORE ? LARGEST_SCORE : score > -LARGEST_SCORE ? score : -LARGEST_SCORE);
}

__device__ double term_of(const ScoreBatch& batch, int row, i64 outcome, int of_events) {
  double weight = weight_of(batch, row);
  if (weight <= 0.0 || outcome < 2 || (of_events && (outcome & 1))) return 0.0;
  return fmin(of_events ? weight : weighted_risk(batch, row, weight), LARGEST_TERM);
}

extern "C" __global__ void raise_exponents(ScoreBatch batch, int of_events, i64 ranks, int* exponents) {
  FOR_GRID(row, batch.rows) {
    i64 outcome = outcome_of(batch.labels[row], 2 * ranks);
    int exponent = (int)(__double_as_longlong(term_of(batch, row, outcome, of_events)) >> 52);
    // A stale value can only cause an atomic that was not needed.
    if (exponent > exponents[outcome >> 1]) atomicMax(&exponents[outcome >> 1], exponent);
  }
}

// Most rows of a cohort outlive its last event. So that rank is summed in registers, and not by atomics on one word.
extern "C" __global__ void add_terms(ScoreBatch batch, int of_events, i64 ranks, const int* __restrict__ exponents,
                                     int bits, i64* sums) {
  i64 of_last_rank = 0;
  FOR_GRID(row, batch.rows) {
    i64 outcome = outcome_of(batch.labels[row], 2 * ranks), rank = outcome >> 1;
    double scale = __longlong_as_double((i64)(1023 + bits + EXPONENT_OF_HALF - exponents[rank]) << 52);
    i64 term = (i64)(term_of(batch, row, outcome, of_events) * scale + 0.5);
    if (rank == ranks - 1) {
      of_last_rank += term;
    } else {
      atomic_add(sums + rank, term);
    }
  }
  add_block_sum(sums + ranks - 1, of_last_rank);
}

extern "C" __global__ void cox_gradients(ScoreBatch batch, i64 ranks, const double* __restrict__ hazards,
                                         float2* gradients) {
  FOR_GRID(row, batch.rows) {
    double weight = weight_of(batch, row), gradient = 0.0, hessian = 0.0;
    if (weight > 0.0) {
      i64 outcome = outcome_of(batch.labels[row], 2 * ranks), rank = outcome >> 1;
      double risk = weighted_risk(batch, row, weight), expected = risk * hazards[2 * rank];
      gradient = (outcome & 1) ? expected : expected - weight;
      hessian = expected - risk * (risk * hazards[2 * rank + 1]);
    }
    gradients[row] = make_float2(to_float(gradient), to_float(hessian < 0.0 ? 0.0 : hessian));
  }
}
