// The gradients of rank_xendcg. Every floating-point step repeats cpu/xendcg.py, which explains them.
//
// A block is one warp, and takes one query. It needs no memory for the rows, since each sweep computes them afresh.

#include "portable_math.cuh"
#include "records.cuh"

const u32 MULTIPLIER = 214013, INCREMENT = 2531011;
const double LEAST_TOTAL = 1e-15f, LEAST_REST = 1.0 / (1ll << 53);

// Adds up the lanes' values. Every lane gets the same bits, since addition commutes.
__device__ double across_lanes(double value) {
  for (int distance = WARP / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(WHOLE_WARP, value, distance);
  return value;
}

// One query, as a lane sees it. `top` is its highest score.
struct Query {
  const double *scores, *labels;
  int score_step, rows;
  double top;
  u32 first_state, jump_factor, jump_offset;

  // Calls `visit(row, exp(score - top), merit)` for each of the lane's rows.
  template <typename Visit>
  __device__ void sweep(Visit visit) const {
    u32 state = first_state;
    FOR_BLOCK(row, rows) {
      double gain = __longlong_as_double((i64)(min((int)labels[row], 1000) + 1023) << 52);
      visit(row, portable_exp(scores[row * score_step] - top), gain - (state >> 16 & 32767) / 32768.0);
      state = jump_factor * state + jump_offset;
    }
  }
};

extern "C" __global__ void __launch_bounds__(WARP)
    xendcg_gradients(const u32* __restrict__ states, const double* __restrict__ all_scores, int score_step,
                     const double* __restrict__ all_labels, const double* __restrict__ weights,
                     const u8* __restrict__ selected, const i64* __restrict__ starts, float2* gradients) {
  int start = starts[blockIdx.x], rows = starts[blockIdx.x + 1] - start;
  if (rows < 2 || (selected && !selected[start])) return;
  const double *scores = all_scores + start * score_step, *labels = all_labels + start;

  // A lane starts at its own row's draw, and then jumps over those of the other lanes.
  u32 first_state = states[blockIdx.x], jump_factor = 1, jump_offset = 0;
  for (int step = 0; step < WARP; step++) {
    if (step <= threadIdx.x) first_state = MULTIPLIER * first_state + INCREMENT;
    jump_factor *= MULTIPLIER, jump_offset = MULTIPLIER * jump_offset + INCREMENT;
  }
  double top = scores[0];
  FOR_BLOCK(row, rows) top = fmax(top, scores[row * score_step]);
  for (int distance = WARP / 2; distance > 0; distance /= 2)
    top = fmax(top, __shfl_xor_sync(WHOLE_WARP, top, distance));

  Query query = {scores, labels, score_step, rows, top, first_state, jump_factor, jump_offset};
  double powers = 0.0, merits = 0.0;
  query.sweep([&](int row, double power, double merit) { powers += power, merits += merit; });
  powers = across_lanes(powers);
  double unit = 1.0 / fmax(across_lanes(merits), LEAST_TOTAL), totals[2] = {0.0, 0.0};

#pragma unroll
  for (int order = 0; order < 3; order++) {
    double sum = 0.0;
    query.sweep([&](int row, double power, double merit) {
      double share = power / powers, rest = fmax(1.0 - share, LEAST_REST), term = share - merit * unit;
      float gradient = to_float(term);
      for (int lower = 0; lower < order; lower++) {
        term = share * (totals[lower] - term / rest);
        gradient = to_float((double)gradient + (double)to_float(term));
      }
      sum += term / rest;
      if (order < 2) return;
      double weight = weights ? weights[start + row] : 1.0;
      gradients[start + row] =
          make_float2(to_float(gradient * weight), to_float(to_float(share * (1.0 - share)) * weight));
    });
    if (order < 2) totals[order] = across_lanes(sum);
  }
}
