// What the searches for thresholds and for categories share. Every floating-point step repeats cpu/gains.py.

#include "records.cuh"

const double EPSILON = 1e-15f;
const int SEARCH_THREADS = 128;

struct Rules {
  double lambda_l1, lambda_l2, max_delta_step, path_smooth, min_gain, min_hessian;
  i64 min_rows;
  double cat_l2, cat_smooth;
  i64 most_left_categories, most_one_hot_bins, min_group_rows;
};

__device__ __forceinline__ double shrink(double gradient, const Rules& rules) {
  return copysign(fmax(fabs(gradient) - rules.lambda_l1, 0.0), gradient);
}

// A node's value before path smoothing.
__device__ __forceinline__ double plain_output(double gradient, double hessian, const Rules& rules) {
  double output = -shrink(gradient, rules) / (hessian + rules.lambda_l2);
  bool too_far = rules.max_delta_step > 0.0 && fabs(output) > rules.max_delta_step;
  return too_far ? copysign(rules.max_delta_step, output) : output;
}

// How much a leaf with these sums and this value lowers the loss.
__device__ __forceinline__ double gain_at(double gradient, double hessian, double output, const Rules& rules) {
  return -(2.0 * shrink(gradient, rules) * output + (hessian + rules.lambda_l2) * output * output);
}

// The same at the value that the rules give it.
__device__ __forceinline__ double leaf_gain(double gradient, double hessian, i64 rows, double parent_output,
                                            const Rules& rules) {
  double shrunk = shrink(gradient, rules), curvature = hessian + rules.lambda_l2;
  if (rules.max_delta_step <= 0.0 && rules.path_smooth <= 0.0) return shrunk * shrunk / curvature;
  double output = plain_output(gradient, hessian, rules);
  if (rules.path_smooth > 0.0) {
    double trust = (double)rows / rules.path_smooth;
    output = output * trust / (trust + 1.0) + parent_output / (trust + 1.0);
  }
  return gain_at(gradient, hessian, output, rules);
}

__device__ __forceinline__ i64 estimate_rows(i64 hessian, double rows_per_hessian) {
  return (i64)((double)hessian * rows_per_hessian + 0.5);
}

// What a search needs to know of its node, in real units.
struct NodeSums {
  double gradient, hessian, rows_per_hessian, output;
  i64 rows;
};

__device__ __forceinline__ NodeSums node_sums(const Query& query, const i64* bucket_rows, const Rules& rules) {
  NodeSums node;
  node.rows = query.sibling_slot >= 0 ? query.parent_rows - bucket_rows[query.bucket] : bucket_rows[query.bucket];
  node.gradient = (double)query.gradient * query.gradient_unit;
  node.hessian = (double)query.hessian * query.hessian_unit + 2.0 * EPSILON;
  node.rows_per_hessian = (double)node.rows / node.hessian * query.hessian_unit;
  node.output = query.is_root ? plain_output(node.gradient, node.hessian, rules) : query.output;
  return node;
}

// Gains are not negative, so their bits are in the same order as they are.
__device__ __forceinline__ void raise_gain(int* feature_gain, double gain) {
  atomicMax(feature_gain, __float_as_int((float)fmax(gain, 1e-37)));
}

// The higher gain wins, then the lower feature. Among non-splits, one that carries the node's totals wins.
__device__ __forceinline__ bool beats(const Split& one, const Split& other) {
  if (one.gain != other.gain) return one.gain > other.gain;
  if (one.feature != other.feature) return (u32)one.feature < (u32)other.feature;
  return one.rows > other.rows;
}

// Leaves the best of the block's `splits` in its first entry.
__device__ __forceinline__ void reduce(Split* splits) {
  for (int half = SEARCH_THREADS / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half && beats(splits[threadIdx.x + half], splits[threadIdx.x]))
      splits[threadIdx.x] = splits[threadIdx.x + half];
  }
}
