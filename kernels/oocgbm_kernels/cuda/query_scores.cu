// The metrics ndcg and map of each query. Every floating-point step repeats cpu/query_scores.py, in its order.

#include "records.cuh"
#include "exact_sums.cuh"
#include "queries.cuh"
#include "score_batch.cuh"

__device__ void add_term(i64* sums, int line, double value) {
  if (threadIdx.x > 0) return;
  ExactSum sum = {sums + line * LIMBS};
  sum.add(value);
  sum.flush_alone();
}

// Returns the mean of a query's weights, in single precision as in LightGBM.
__device__ double mean_weight(const double* weights, int rows) {
  float total = 0.0f;
  for (int row = 0; row < rows; row++) total += to_float(weights[row]);
  return to_float((double)total / rows);
}

// Every lane takes the same steps, so that all can help to find the ideal gains. Without `gains`, the metric is map.
extern "C" __global__ void __launch_bounds__(WARP)
    sum_query_scores(ScoreBatch batch, const i64* __restrict__ starts, const i64* __restrict__ tops, int top_count,
                     const double* __restrict__ gains, const double* __restrict__ discounts, i64* sums) {
  __shared__ short order[MOST_RANKED_ROWS];
  int start = starts[blockIdx.x], rows = starts[blockIdx.x + 1] - start;
  if (!batch.has(start)) return;
  const double* labels = batch.labels + start;
  double weight = batch.weights ? mean_weight(batch.weights + start, rows) : 1.0;
  add_term(sums, 0, weight);
  order_rows([&](int row) { return batch.score(start + row); }, rows, order);

  int relevant = 0;
  FOR_BLOCK(row, rows) relevant += labels[row] > 0.5;
  relevant = warp_sum(relevant);
  // LightGBM counts 1 for a query with nothing to find, whatever its weight.
  bool is_void = gains && !(ideal_gain(labels, rows, min((int)tops[0], rows), gains, discounts) > 0.0);
  double total = 0.0;
  for (int line = 0, rank = 0, hits = 0; line < top_count; line++) {
    int top = min((int)tops[line], rows);
    for (; rank < top; rank++) {
      double label = labels[order[rank]];
      if (gains) total += gains[(int)label] * discounts[rank];
      else if (label > 0.5) total += ++hits / (rank + 1.0);
    }
    double value = relevant ? total / min(relevant, top) : 1.0;
    if (gains) value = total / ideal_gain(labels, rows, top, gains, discounts);
    add_term(sums, 1 + line, is_void ? 1.0 : value * weight);
  }
}
