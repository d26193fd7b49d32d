// LightGBM's search for the best threshold, on integer histograms. Every floating-point step repeats
// cpu/split_search.py operation for operation.
//
// A thread searches one feature of one node (blockIdx.y), and a warp one band, so its loads are contiguous.

#include "records.cuh"

const double EPSILON = 1e-15f;
const int SEARCH_THREADS = 128;

struct Rules {
  double lambda_l1, lambda_l2, max_delta_step, path_smooth, min_gain, min_hessian;
  i64 min_rows;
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

// How much a leaf with these sums lowers the loss.
__device__ __forceinline__ double leaf_gain(double gradient, double hessian, i64 rows, double parent_output,
                                            const Rules& rules) {
  double shrunk = shrink(gradient, rules), curvature = hessian + rules.lambda_l2;
  if (rules.max_delta_step <= 0.0 && rules.path_smooth <= 0.0) return shrunk * shrunk / curvature;
  double output = plain_output(gradient, hessian, rules);
  if (rules.path_smooth > 0.0) {
    double trust = (double)rows / rules.path_smooth;
    output = output * trust / (trust + 1.0) + parent_output / (trust + 1.0);
  }
  return -(2.0 * shrunk * output + curvature * output * output);
}

__device__ __forceinline__ i64 estimate_rows(i64 hessian, double rows_per_hessian) {
  return (i64)((double)hessian * rows_per_hessian + 0.5);
}

// Moves `steps` bins, from `first_bin` on, one by one to one side of the split: the right when going DOWNWARD.
// `best` holds the node's totals, and takes each split that beats its gain.
template <bool DOWNWARD>
__device__ __forceinline__ void scan(const Cell* cells, const FeatureLane& lane, int first_bin, int steps, i64 rows,
                                     double rows_per_hessian, const Query& query, const Rules& rules, Split& best) {
  i64 gradient = 0, hessian = 0;
  Cell next = cells[first_bin * GROUP_BYTES];
  for (int step = 0; step < steps; step++) {
    int bin = DOWNWARD ? first_bin - step : first_bin + step;
    Cell cell = next;
    next = cells[(DOWNWARD ? bin - 1 : bin + 1) * GROUP_BYTES];
    gradient += cell.gradient;
    hessian += cell.hessian;
    rows += estimate_rows(cell.hessian, rows_per_hessian);
    double near_hessian = (double)hessian * query.hessian_unit + EPSILON;
    if (rows < rules.min_rows || near_hessian < rules.min_hessian) continue;
    double far_hessian = (double)(best.hessian - hessian) * query.hessian_unit + EPSILON;
    if (best.rows - rows < rules.min_rows || far_hessian < rules.min_hessian) break;
    double gain = leaf_gain((double)gradient * query.gradient_unit, near_hessian, rows, query.output, rules) +
                  leaf_gain((double)(best.gradient - gradient) * query.gradient_unit, far_hessian, best.rows - rows,
                            query.output, rules);
    if (!(gain > best.gain)) continue;
    best.gain = gain;
    best.feature = lane.feature;
    best.threshold = DOWNWARD ? bin - 1 : bin;
    best.missing_left = DOWNWARD;
    best.left_gradient = DOWNWARD ? best.gradient - gradient : gradient;
    best.left_hessian = DOWNWARD ? best.hessian - hessian : hessian;
    best.left_rows = DOWNWARD ? best.rows - rows : rows;
  }
}

// The best split of one feature. With `sibling`, `cells` holds the parent's bins and is left holding the node's.
__device__ __forceinline__ Split search_feature(Cell* cells, const Cell* __restrict__ sibling, const FeatureLane& lane,
                                                i64 rows, Query query, const Rules& rules) {
  Split best = {};
  best.feature = NO_FEATURE;
  best.rows = rows;
#pragma unroll 4
  for (int bin = 0; bin < lane.num_bins; bin++) {
    Cell cell = cells[bin * GROUP_BYTES];
    if (sibling) {
      Cell taken = sibling[bin * GROUP_BYTES];
      cell = {cell.gradient - taken.gradient, cell.hessian - taken.hessian};
      cells[bin * GROUP_BYTES] = cell;
    }
    best.gradient += cell.gradient;
    best.hessian += cell.hessian;
  }
  double hessian = (double)best.hessian * query.hessian_unit + 2.0 * EPSILON;
  double rows_per_hessian = (double)rows / hessian * query.hessian_unit;
  double gradient = (double)best.gradient * query.gradient_unit;
  if (query.is_root) query.output = plain_output(gradient, hessian, rules);
  double unsplit_gain = leaf_gain(gradient, hessian, rows, query.output, rules);
  best.gain = unsplit_gain + rules.min_gain;

  bool nan_floats = (lane.flags & HAS_NAN_BIN) && lane.num_bins > 2;
  int top_bin = lane.num_bins - 1 - nan_floats;
  scan<true>(cells, lane, top_bin, top_bin, 0, rows_per_hessian, query, rules, best);
  if (nan_floats) {
    // LightGBM keeps no sums for a commonest first bin, and gives it the rows that the others leave.
    i64 uncounted = 0;
    if (lane.flags & FIRST_BIN_IS_COMMONEST) {
      uncounted = rows;
      for (int bin = 0; bin < lane.num_bins; bin++)
        uncounted -= estimate_rows(cells[bin * GROUP_BYTES].hessian, rows_per_hessian);
    }
    scan<false>(cells, lane, 0, lane.num_bins - 1, uncounted, rows_per_hessian, query, rules, best);
  } else if (lane.flags & HAS_NAN_BIN) {
    best.missing_left = false;
  }
  best.gain = best.feature == NO_FEATURE ? 0.0 : best.gain - unsplit_gain;
  return best;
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

extern "C" __global__ void __launch_bounds__(SEARCH_THREADS)
    search_bands(const FeatureLane* __restrict__ lanes, const i64* __restrict__ band_cells, int first_band,
                 int end_band, Cell* histograms, i64 slot_cells, i64 panel_first_cell,
                 const Query* __restrict__ queries, const i64* __restrict__ bucket_rows, Rules rules, u32* masks,
                 i64 mask_words, Split* candidates, int* feature_gains) {
  __shared__ Split splits[SEARCH_THREADS];
  Split& own = splits[threadIdx.x];
  own = {};
  own.feature = NO_FEATURE;
  Query query = queries[blockIdx.y];
  bool subtracts = query.sibling_slot >= 0;
  i64 rows = subtracts ? query.parent_rows - bucket_rows[query.bucket] : bucket_rows[query.bucket];
  const int WARPS = SEARCH_THREADS / WARP;
  int lane_index = threadIdx.x % WARP;
  for (int band = first_band + blockIdx.x * WARPS + threadIdx.x / WARP; band < end_band; band += gridDim.x * WARPS) {
    bool splittable = false;
    if (masks[query.parent_mask * mask_words + band] >> lane_index & 1) {
      FeatureLane lane = lanes[(i64)band * WARP + lane_index];
      Cell* cells = histograms + (band_cells[band] - panel_first_cell) + lane.first_cell;
      Split split = search_feature(cells + query.slot * slot_cells,
                                   subtracts ? cells + query.sibling_slot * slot_cells : nullptr, lane, rows, query, rules);
      splittable = split.feature != NO_FEATURE;
      // Gains are not negative, so their bits are in the same order as they are.
      if (feature_gains && splittable)
        atomicMax(&feature_gains[(query.gain_line * mask_words + band) * WARP + lane_index],
                  __float_as_int((float)fmax(split.gain, 1e-37)));
      if (beats(split, own)) own = split;
    }
    u32 mask = __ballot_sync(WHOLE_WARP, splittable);
    if (lane_index == 0) masks[query.mask * mask_words + band] = mask;
  }
  reduce(splits);
  if (threadIdx.x == 0) candidates[(i64)blockIdx.y * gridDim.x + blockIdx.x] = splits[0];
}

// One block a node merges its `count` candidates into the best split so far.
extern "C" __global__ void __launch_bounds__(SEARCH_THREADS)
    merge_candidates(const Split* __restrict__ candidates, int count, Split* best) {
  __shared__ Split splits[SEARCH_THREADS];
  Split& own = splits[threadIdx.x];
  own = best[blockIdx.x];
  candidates += (i64)blockIdx.x * count;
  FOR_BLOCK(i, count) if (beats(candidates[i], own)) own = candidates[i];
  reduce(splits);
  if (threadIdx.x == 0) best[blockIdx.x] = splits[0];
}
