// The gradients of lambdarank. Every floating-point step repeats cpu/ranking.py, and sums are taken in its order.
//
// A block is one warp, and takes one query at a time. A lane adds up all the pairs of one row, so each pair is
// computed twice, and no sum is shared.

#include "portable_math.cuh"
#include "records.cuh"
#include "queries.cuh"

const double STEPS = 1 << 20, REACH = 25.0, LEAST_DISTANCE = 0.01f;

struct Ranked {
  double score, discount;
  int label;
};

// Holds what all the pairs of one query have in common. `unit` is one over the query's ideal DCG.
struct PairRules {
  const double* gains;
  double sigmoid, reach, steps_per_score, unit;
  bool by_distance;
};

// For two rows with different labels, returns how hard the better one is pulled up (its lambda), and the hessian.
__device__ __forceinline__ double2 pull_of(const Ranked& upper, const Ranked& lower, const PairRules& rules) {
  double sign = upper.label > lower.label ? 1.0 : -1.0, lead = sign * (upper.score - lower.score);
  double gap = sign * (rules.gains[upper.label] - rules.gains[lower.label]);
  double change = gap * (upper.discount - lower.discount) * rules.unit;
  if (rules.by_distance) change /= LEAST_DISTANCE + fabs(lead);
  double step = fmin(fmax(floor((lead + rules.reach) * rules.steps_per_score), 0.0), STEPS - 1.0);
  double swap_chance = 1.0 / (1.0 + portable_exp(step * (2 * REACH / STEPS) - REACH));
  return {swap_chance * (rules.sigmoid * change),
          swap_chance * (1.0 - swap_chance) * (rules.sigmoid * rules.sigmoid * change)};
}

extern "C" __global__ void __launch_bounds__(WARP)
    rank_gradients(const double* __restrict__ gains, const double* __restrict__ discounts, int most_top, double sigmoid,
                   int is_normalised, const double* __restrict__ all_scores, int score_step,
                   const double* __restrict__ all_labels, const double* __restrict__ weights,
                   const int* __restrict__ positions, const double* __restrict__ biases,
                   const u8* __restrict__ selected, const i64* __restrict__ starts, float2* gradients) {
  __shared__ short order[MOST_RANKED_ROWS];
  int start = starts[blockIdx.x], rows = starts[blockIdx.x + 1] - start, top = min(most_top, rows);
  if (selected && !selected[start]) return;
  const double *scores = all_scores + start * score_step, *labels = all_labels + start;
  bool differs = false;
  FOR_BLOCK(row, rows) differs |= labels[row] != labels[0];
  if (!__any_sync(WHOLE_WARP, differs)) return;

  auto plain = [&](int row) { return scores[row * score_step]; };
  auto biased = [&](int row) { return plain(row) + biases[node_of(positions[start + row])]; };
  if (biases) order_rows(biased, rows, order);
  else order_rows(plain, rows, order);
  auto at = [&](int rank) {
    int row = order[rank];
    return Ranked{biases ? biased(row) : plain(row), discounts[rank], (int)labels[row]};
  };
  double best = ideal_gain(labels, rows, top, gains, discounts), reach = REACH / sigmoid, total = 0.0;
  bool by_distance = is_normalised && at(0).score != at(rows - 1).score;
  PairRules rules = {gains, sigmoid, reach, STEPS / (2 * reach), best > 0.0 ? 1.0 / best : best, by_distance};

  for (int first = 0; first < rows; first += WARP) {
    int rank = first + threadIdx.x;
    double pulls_below = 0.0;
    if (rank < rows) {
      Ranked row = at(rank);
      float2 sum = {0.0f, 0.0f};
      // A pair counts only if its higher-ranked row is among the `top`.
      for (int other = 0; other < (rank < top ? rows : top); other++) {
        Ranked rival = at(other);
        if (rival.label == row.label) continue;
        double2 pull = pull_of(other < rank ? rival : row, other < rank ? row : rival, rules);
        sum.x += to_float(row.label > rival.label ? -pull.x : pull.x);
        sum.y += to_float(pull.y);
        if (other > rank) pulls_below += pull.x;
      }
      gradients[start + order[rank]] = sum;
    }
    for (int lane = 0; lane < WARP && first + lane < top; lane++) total += __shfl_sync(WHOLE_WARP, pulls_below, lane);
  }
  total *= 2.0;
  double scale = is_normalised && total > 0.0 ? portable_log2(1.0 + total) / total : 1.0;
  FOR_BLOCK(rank, rows) {
    int row = start + order[rank];
    double weight = weights ? weights[row] : 1.0;
    float2 sum = gradients[row];
    gradients[row] =
        make_float2(to_float(to_float(sum.x * scale) * weight), to_float(to_float(sum.y * scale) * weight));
  }
}
