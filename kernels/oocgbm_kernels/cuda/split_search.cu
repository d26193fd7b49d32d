// LightGBM's search for the best threshold, on integer histograms. Every floating-point step repeats
// cpu/split_search.py operation for operation.
//
// A thread searches one feature of one node (blockIdx.y), and a warp one band of 32 features (see
// histogram_layout.py), so that the warp's loads are contiguous.

#include "gains.cuh"

const int BINS_AT_ONCE = 4;

__device__ __forceinline__ int direction_of(const FeatureLane& lane) {
  return lane.flags & INCREASING ? 1 : lane.flags & DECREASING ? -1 : 0;
}

// Tries thresholds by moving `steps` bins, from `first_bin` on, one by one to the near side of the split, which is the
// right one when going DOWNWARD. If zero counts as missing, its bin stays on the far side. `best` holds the node's
// totals, and takes each split that beats its gain.
template <bool DOWNWARD>
__device__ __forceinline__ void sweep_bins(const Cell* cells, const FeatureLane& lane, int first_bin, int steps,
                                           i64 rows, double rows_per_hessian, const NodeSearch& search,
                                           const Rules& rules, Split& best) {
  int zero_bin = lane.flags & ZERO_IS_MISSING ? lane.flags >> ZERO_BIN_SHIFT : -1;
  int only_threshold = only_split(search, lane.feature, lane.num_bins - 2);
  int direction = DOWNWARD ? -direction_of(lane) : direction_of(lane);
  i64 gradient = 0, hessian = 0;
  Cell next = cells[first_bin * step_of(lane)];
  for (int step = 0; step < steps; step++) {
    int bin = DOWNWARD ? first_bin - step : first_bin + step;
    Cell cell = next;
    next = cells[(DOWNWARD ? bin - 1 : bin + 1) * step_of(lane)];
    if (bin == zero_bin) continue;
    // An empty bin only repeats the gain of the threshold before.
    if (step && !(cell.gradient | cell.hessian) && only_threshold < 0) continue;
    gradient += cell.gradient;
    hessian += cell.hessian;
    rows += estimate_rows(cell.hessian, rows_per_hessian);
    double near_hessian = (double)hessian * search.hessian_unit + EPSILON;
    if (rows < rules.min_rows || near_hessian < rules.min_hessian) continue;
    double far_hessian = (double)(best.hessian - hessian) * search.hessian_unit + EPSILON;
    if (best.rows - rows < rules.min_rows || far_hessian < rules.min_hessian) break;
    int threshold = DOWNWARD ? bin - 1 : bin;
    if (only_threshold >= 0 && threshold != only_threshold) continue;
    Side near = {(double)gradient * search.gradient_unit, near_hessian, rows};
    Side far = {(double)(best.gradient - gradient) * search.gradient_unit, far_hessian, best.rows - rows};
    double gain = split_gain(near, far, direction, search.output, search, rules);
    if (!(gain > best.gain)) continue;
    best.gain = gain;
    best.feature = lane.feature;
    best.threshold = threshold;
    best.missing_left = DOWNWARD;
    best.left_gradient = DOWNWARD ? best.gradient - gradient : gradient;
    best.left_hessian = DOWNWARD ? best.hessian - hessian : hessian;
    best.left_rows = DOWNWARD ? best.rows - rows : rows;
  }
}

// Returns the best split of one feature. With `sibling`, `cells` holds the parent's bins at first, and then the node's.
// For a categorical feature it only subtracts the sibling and checks the totals. category_search.cu does the search.
__device__ __forceinline__ Split search_feature(Cell* cells, const Cell* __restrict__ sibling, const FeatureLane& lane,
                                                const NodeSums& node, const NodeSearch& search, const Rules& rules) {
  Split best = {};
  best.feature = NO_FEATURE;
  best.rows = node.rows;
  for (int first = 0; first < lane.num_bins; first += BINS_AT_ONCE) {
    // All the loads come before any store, so that they wait for memory together.
    Cell own[BINS_AT_ONCE], other[BINS_AT_ONCE];
#pragma unroll
    for (int i = 0; i < BINS_AT_ONCE; i++) {
      bool exists = first + i < lane.num_bins;
      own[i] = exists ? cells[(first + i) * step_of(lane)] : Cell{0, 0};
      other[i] = exists && sibling ? sibling[(first + i) * step_of(lane)] : Cell{0, 0};
    }
#pragma unroll
    for (int i = 0; i < BINS_AT_ONCE; i++) {
      Cell cell = {own[i].gradient - other[i].gradient, own[i].hessian - other[i].hessian};
      if (other[i].gradient | other[i].hessian) cells[(first + i) * step_of(lane)] = cell;
      best.gradient += cell.gradient;
      best.hessian += cell.hessian;
    }
  }
  if (lane.omitted_bin >= 0) {
    cells[lane.omitted_bin].gradient += search.gradient - best.gradient;
    cells[lane.omitted_bin].hessian += search.hessian - best.hessian;
    best.gradient = search.gradient;
    best.hessian = search.hessian;
  }
  if (best.gradient != search.gradient || best.hessian != search.hessian) {
    best.gain = INFINITE;
    best.feature = lane.feature;
    best.kind = WRONG_SUMS;
    return best;
  }
  if (lane.flags & IS_CATEGORICAL) return best;
  double rows_per_hessian = node.rows_per_hessian;
  double unsplit_gain = leaf_gain({node.gradient, node.hessian, node.rows}, node.output, rules);
  best.gain = unsplit_gain + rules.min_gain;

  bool nan_picks_side = (lane.flags & HAS_NAN_BIN) && lane.num_bins > 2;
  int top_bin = lane.num_bins - 1 - nan_picks_side;
  sweep_bins<true>(cells, lane, top_bin, top_bin, 0, rows_per_hessian, search, rules, best);
  if (nan_picks_side || (lane.flags & ZERO_IS_MISSING)) {
    // If the first bin is the commonest, LightGBM gives it all the rows that the other bins' estimates leave.
    i64 uncounted = 0;
    if (nan_picks_side && (lane.flags & FIRST_BIN_IS_COMMONEST)) {
      uncounted = node.rows;
      for (int bin = 0; bin < lane.num_bins; bin++)
        uncounted -= estimate_rows(cells[bin * step_of(lane)].hessian, rows_per_hessian);
    }
    sweep_bins<false>(cells, lane, 0, lane.num_bins - 1, uncounted, rows_per_hessian, search, rules, best);
  } else if (lane.flags & HAS_NAN_BIN) {
    best.missing_left = false;
  }
  best.gain = best.feature == NO_FEATURE ? 0.0 : best.gain - unsplit_gain;
  if (best.feature != NO_FEATURE && direction_of(lane) && search.monotone_factor != 1.0)
    best.gain = (best.gain - rules.min_gain) * search.monotone_factor + rules.min_gain;
  return best;
}

extern "C" __global__ void __launch_bounds__(SEARCH_THREADS)
    search_bands(const FeatureLane* __restrict__ lanes, const i64* __restrict__ band_cells, int first_band,
                 int end_band, Cell* histograms, i64 slot_cells, i64 panel_first_cell,
                 const NodeSearch* __restrict__ searches, const i64* __restrict__ bucket_rows, Rules rules, u32* masks,
                 const u32* __restrict__ allowed, i64 mask_words, Split* candidates, int* feature_gains) {
  __shared__ Split splits[SEARCH_THREADS];
  Split& thread_best = splits[threadIdx.x];
  thread_best = {};
  thread_best.feature = NO_FEATURE;
  NodeSearch search = searches[blockIdx.y];
  bool subtracts = search.sibling_slot >= 0;
  NodeSums node = node_sums(search, bucket_rows, rules);
  search.output = node.output;
  const int WARPS = SEARCH_THREADS / WARP;
  int lane_index = threadIdx.x % WARP;
  for (int band = first_band + blockIdx.x * WARPS + threadIdx.x / WARP; band < end_band; band += gridDim.x * WARPS) {
    bool splittable = false;
    if (masks[search.parent_mask * mask_words + band] >> lane_index & 1) {
      FeatureLane lane = lanes[(i64)band * WARP + lane_index];
      Cell* cells = histograms + (band_cells[band] - panel_first_cell) + lane.first_cell;
      Split split = search_feature(cells + search.slot * slot_cells,
                                   subtracts ? cells + search.sibling_slot * slot_cells : nullptr, lane, node,
                                   search, rules);
      splittable = split.feature != NO_FEATURE;
      if (split.kind == WRONG_SUMS || may_win(search, lane.feature, allowed, mask_words, band, lane_index)) {
        if (feature_gains && splittable)
          raise_gain(&feature_gains[(search.gain_line * mask_words + band) * WARP + lane_index], split.gain);
        if (beats(split, thread_best)) thread_best = split;
      }
    }
    u32 mask = __ballot_sync(WHOLE_WARP, splittable);
    if (lane_index == 0) masks[search.mask * mask_words + band] = mask;
  }
  reduce(splits);
  if (threadIdx.x == 0) candidates[(i64)blockIdx.y * gridDim.x + blockIdx.x] = splits[0];
}

// Each block merges one node's `count` candidates into its best split so far.
extern "C" __global__ void __launch_bounds__(SEARCH_THREADS)
    merge_candidates(const Split* __restrict__ candidates, int count, Split* best) {
  __shared__ Split splits[SEARCH_THREADS];
  Split& thread_best = splits[threadIdx.x];
  thread_best = best[blockIdx.x];
  candidates += (i64)blockIdx.x * count;
  FOR_BLOCK(i, count) if (beats(candidates[i], thread_best)) thread_best = candidates[i];
  reduce(splits);
  if (threadIdx.x == 0) best[blockIdx.x] = splits[0];
}
