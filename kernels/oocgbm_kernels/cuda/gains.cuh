// What the searches for thresholds and for categories share. Every floating-point step repeats cpu/gains.py.

#include "records.cuh"

const double EPSILON = 1e-15f;
const int SEARCH_THREADS = 256, BINS_AT_ONCE = 4;
#define INFINITE __longlong_as_double(0x7ff0000000000000ll)

struct Rules {
  double lambda_l1, lambda_l2, max_delta_step, path_smooth, min_gain, min_hessian;
  i64 min_rows;
  double cat_l2, cat_smooth;
  i64 most_left_categories, most_one_hot_bins, min_group_rows, is_monotone;
};

__device__ __forceinline__ double shrink(double gradient, const Rules& rules) {
  return copysign(fmax(fabs(gradient) - rules.lambda_l1, 0.0), gradient);
}

// Returns a node's value before path smoothing.
__device__ __forceinline__ double plain_output(double gradient, double hessian, const Rules& rules) {
  double output = -shrink(gradient, rules) / (hessian + rules.lambda_l2);
  bool too_far = rules.max_delta_step > 0.0 && fabs(output) > rules.max_delta_step;
  return too_far ? copysign(rules.max_delta_step, output) : output;
}

// Returns how much a leaf with these sums and this value lowers the loss.
__device__ __forceinline__ double gain_at(double gradient, double hessian, double output, const Rules& rules) {
  return -(2.0 * shrink(gradient, rules) * output + (hessian + rules.lambda_l2) * output * output);
}

// Holds the sums of a node, or of one side of a split, as real numbers instead of scaled integers.
struct Side {
  double gradient, hessian;
  i64 rows;
};

__device__ __forceinline__ double smoothed_output(const Side& side, double parent_output, const Rules& rules) {
  double output = plain_output(side.gradient, side.hessian, rules);
  if (rules.path_smooth <= 0.0) return output;
  double trust = (double)side.rows / rules.path_smooth;
  return output * trust / (trust + 1.0) + parent_output / (trust + 1.0);
}

// Returns how much a leaf with these sums lowers the loss, at the value that the rules give it.
__device__ __forceinline__ double leaf_gain(const Side& side, double parent_output, const Rules& rules) {
  double shrunk = shrink(side.gradient, rules), curvature = side.hessian + rules.lambda_l2;
  if (rules.max_delta_step <= 0.0 && rules.path_smooth <= 0.0) return shrunk * shrunk / curvature;
  return gain_at(side.gradient, side.hessian, smoothed_output(side, parent_output, rules), rules);
}

// Returns the sum of the leaf gains of a split's two sides, or -inf if it breaks a monotone constraint. With
// `direction` 1 the value of `other` must not be below that of `one`, and with -1 not above it.
__device__ __forceinline__ double split_gain(const Side& one, const Side& other, int direction, double parent_output,
                                             const NodeSearch& search, const Rules& rules) {
  if (!rules.is_monotone) return leaf_gain(one, parent_output, rules) + leaf_gain(other, parent_output, rules);
  double one_output = fmin(fmax(smoothed_output(one, parent_output, rules), search.lower), search.upper);
  double other_output = fmin(fmax(smoothed_output(other, parent_output, rules), search.lower), search.upper);
  if (direction * (one_output - other_output) > 0.0) return -INFINITE;
  return gain_at(one.gradient, one.hessian, one_output, rules) +
         gain_at(other.gradient, other.hessian, other_output, rules);
}

// Returns `gain` with its part above `min_gain` multiplied by `factor`.
__device__ __forceinline__ double scaled_gain(double gain, double factor, const Rules& rules) {
  return factor == 1.0 ? gain : (gain - rules.min_gain) * factor + rules.min_gain;
}

// Returns which one of a feature's `count` splits `extra_trees` tries, or -1 if all are tried.
__device__ __forceinline__ int only_split(const NodeSearch& search, int feature, int count) {
  if (search.threshold_key == 0) return -1;
  return (hash_row(search.threshold_key, feature) >> 32) * (u64)max(count, 1) >> 32;
}

// Returns whether interaction constraints and the node's draw of features let it split on this feature.
__device__ __forceinline__ bool may_win(const NodeSearch& search, int feature, const u32* allowed, i64 mask_words,
                                        i64 band, int lane_index) {
  if (search.allowed_mask >= 0 && !(allowed[search.allowed_mask * mask_words + band] >> lane_index & 1)) return false;
  return search.feature_limit == ~0ull || hash_row(search.feature_key, feature) <= search.feature_limit;
}

__device__ __forceinline__ i64 estimate_rows(i64 hessian, double rows_per_hessian) {
  return (i64)((double)hessian * rows_per_hessian + 0.5);
}

// Holds the totals and the value of the node that is being searched, as real numbers.
struct NodeSums {
  double gradient, hessian, rows_per_hessian, output;
  i64 rows;
};

__device__ __forceinline__ NodeSums node_sums(const NodeSearch& search, const i64* bucket_rows, const Rules& rules) {
  NodeSums node;
  node.rows = search.sibling_slot >= 0 ? search.parent_rows - bucket_rows[search.bucket] : bucket_rows[search.bucket];
  node.gradient = (double)search.gradient * search.gradient_unit;
  node.hessian = (double)search.hessian * search.hessian_unit + 2.0 * EPSILON;
  node.rows_per_hessian = (double)node.rows / node.hessian * search.hessian_unit;
  node.output = search.is_root ? plain_output(node.gradient, node.hessian, rules) : search.output;
  return node;
}

// Gains are never negative, so comparing their bits as integers compares the gains.
__device__ __forceinline__ void raise_gain(int* feature_gain, double gain) {
  atomicMax(feature_gain, __float_as_int((float)fmax(gain, 1e-37)));
}

// The higher gain wins, and then the lower feature. Of two records with no split, one with the node's totals wins.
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
