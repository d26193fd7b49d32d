// LightGBM's search for the best threshold, on integer histograms. Every floating-point step repeats
// cpu/split_search.py operation for operation.
//
// A warp searches one band of 32 features (see histogram_layout.py) of one node (blockIdx.y), so that its loads are
// contiguous. If features have many bins, several warps share a band, and each takes one *segment* of the bins. The
// threads that share a feature are its *team*. Sums are integers, so a segment starts from the very sums that one
// thread would have reached.

#include "gains.cuh"

struct Sums {
  i64 gradient, hessian, rows;

  __device__ void add(const Sums& other) { gradient += other.gradient, hessian += other.hessian, rows += other.rows; }
};

// Unless a team has one thread, every thread of the block must call its methods together.
struct Team {
  int size, segment;

  __device__ explicit Team(int segments) : size(segments), segment(threadIdx.x / WARP % segments) {}

  // Gives each thread the others' `own` values: that of segment s is at [s * WARP], until the next call.
  __device__ const Sums* share(const Sums& own) const {
    __shared__ Sums shared[SEARCH_THREADS];
    if (size > 1) __syncthreads();
    shared[threadIdx.x] = own;
    if (size > 1) __syncthreads();
    return shared + threadIdx.x - segment * WARP;
  }

  __device__ Sums sum_of(const Sums& own, int first_segment, int end_segment) const {
    const Sums* all = share(own);
    Sums sum = {};
    for (int other = first_segment; other < end_segment; other++) sum.add(all[other * WARP]);
    return sum;
  }

  __device__ Sums total(const Sums& own) const { return sum_of(own, 0, size); }

  // Sums over the segments that a sweep passes before this one.
  __device__ Sums passed(const Sums& own, bool downward) const {
    return downward ? sum_of(own, segment + 1, size) : sum_of(own, 0, segment);
  }

  __device__ bool anyone(bool wants) const { return size > 1 ? __syncthreads_or(wants) : wants; }
};

// One thread's part of a feature: the bins [first, end). A thread without a feature to search has none.
struct Segment {
  Cell* cells;
  FeatureLane lane;
  int first, end;

  __device__ Cell& operator[](int bin) const { return cells[bin * step_of(lane)]; }
};

// The best threshold that a thread has found. Its gain still includes that of the unsplit node.
struct Threshold {
  double gain;
  Sums left;
  int bin;  // This is -1 if there is none.
  bool downward;
};

__device__ __forceinline__ int direction_of(const FeatureLane& lane) {
  return lane.flags & INCREASING ? 1 : lane.flags & DECREASING ? -1 : 0;
}

// Returns the sums of the segment. With `sibling`, its cells hold the parent's bins at first, and then the node's.
__device__ __forceinline__ Sums subtract_and_sum(const Segment& own, const Cell* __restrict__ sibling) {
  Sums sum = {};
  for (int first = own.first; first < own.end; first += BINS_AT_ONCE) {
    // All the loads come before any store, so that they wait for memory together.
    Cell cells[BINS_AT_ONCE], others[BINS_AT_ONCE];
#pragma unroll
    for (int i = 0; i < BINS_AT_ONCE; i++) {
      bool exists = first + i < own.end;
      cells[i] = exists ? own[first + i] : Cell{0, 0};
      others[i] = exists && sibling ? sibling[(first + i) * step_of(own.lane)] : Cell{0, 0};
    }
#pragma unroll
    for (int i = 0; i < BINS_AT_ONCE; i++) {
      Cell cell = {cells[i].gradient - others[i].gradient, cells[i].hessian - others[i].hessian};
      if (others[i].gradient | others[i].hessian) own[first + i] = cell;
      sum.add({cell.gradient, cell.hessian, 0});
    }
  }
  return sum;
}

__device__ __forceinline__ Sums sum_bins(const Segment& own, int first, int end, int skipped, const NodeSums& node) {
  Sums sum = {};
#pragma unroll BINS_AT_ONCE
  for (int bin = first; bin < end; bin++) {
    Cell cell = own[bin];
    if (bin != skipped) sum.add({cell.gradient, cell.hessian, estimate_rows(cell.hessian, node.rows_per_hessian)});
  }
  return sum;
}

// Tries thresholds by moving the bins [low, high) one by one to the near side of the split, which is the right one when
// going DOWNWARD, and starts with `first_rows`. If zero counts as missing, its bin stays on the far side. The sweep
// ends where the far side gets too small. `best` takes each split that beats its gain.
template <bool DOWNWARD>
__device__ __forceinline__ void sweep_bins(const Team& team, const Segment& own, int low, int high, i64 first_rows,
                                           const NodeSums& node, const NodeSearch& search, const Rules& rules,
                                           Threshold& best) {
  const FeatureLane& lane = own.lane;
  int zero_bin = lane.flags & ZERO_IS_MISSING ? lane.flags >> ZERO_BIN_SHIFT : -1;
  int only_threshold = only_split(search, lane.feature, lane.num_bins - 2);
  int direction = DOWNWARD ? -direction_of(lane) : direction_of(lane), step = DOWNWARD ? -1 : 1;
  int first = max(low, own.first), end = min(high, own.end), bin = DOWNWARD ? end - 1 : first;
  Sums moved = team.size > 1 ? team.passed(sum_bins(own, first, end, zero_bin, node), DOWNWARD) : Sums{};
  moved.rows += first_rows;

  Threshold found = best;
  Cell next = first < end ? own[bin] : Cell{0, 0};
  // The steps are counted, since CUDA 13.0 ends a downward loop early that compares `bin` with both bounds.
  int steps = end - first;
  for (; steps > 0; steps--, bin += step) {
    Cell cell = next;
    next = own[bin + step];
    if (bin == zero_bin) continue;
    // An empty bin only repeats the gain of the threshold before.
    if (bin != (DOWNWARD ? high - 1 : low) && !(cell.gradient | cell.hessian) && only_threshold < 0) continue;
    moved.add({cell.gradient, cell.hessian, estimate_rows(cell.hessian, node.rows_per_hessian)});
    double near_hessian = (double)moved.hessian * search.hessian_unit + EPSILON;
    if (moved.rows < rules.min_rows || near_hessian < rules.min_hessian) continue;
    Sums rest = {search.gradient - moved.gradient, search.hessian - moved.hessian, node.rows - moved.rows};
    double far_hessian = (double)rest.hessian * search.hessian_unit + EPSILON;
    if (rest.rows < rules.min_rows || far_hessian < rules.min_hessian) break;
    int threshold = DOWNWARD ? bin - 1 : bin;
    if (only_threshold >= 0 && threshold != only_threshold) continue;
    Side near = {(double)moved.gradient * search.gradient_unit, near_hessian, moved.rows};
    Side far = {(double)rest.gradient * search.gradient_unit, far_hessian, rest.rows};
    double gain = split_gain(near, far, direction, node.output, search, rules);
    if (gain > found.gain) found = {gain, DOWNWARD ? rest : moved, threshold, DOWNWARD};
  }
  bool has_ended = steps > 0;
  if (team.size == 1 || team.passed({has_ended}, DOWNWARD).gradient == 0) best = found;
}

// Returns the segment with the best of the team's thresholds, or -1. Of equal ones, that which was tried first wins.
__device__ __forceinline__ int winning_segment(const Team& team, const Threshold& own) {
  int turn = own.downward ? -1 - team.segment : team.segment, winner = -1;
  const Sums* all = team.share({__double_as_longlong(own.gain), turn, own.bin});
  for (int other = 0; other < team.size; other++) {
    const Sums &rival = all[other * WARP], &best = all[max(winner, 0) * WARP];
    double gain = __longlong_as_double(rival.gradient), best_gain = __longlong_as_double(best.gradient);
    bool is_better = gain > best_gain || (gain == best_gain && rival.hessian < best.hessian);
    if (rival.rows >= 0 && (winner < 0 || is_better)) winner = other;
  }
  return winner;
}

// Searches one feature, and returns the segment whose thread has the result in `split`. The others get its `feature`.
// For a categorical feature it only subtracts the sibling and checks the totals. category_search.cu does the search.
__device__ __forceinline__ int search_feature(const Team& team, const Segment& own, const Cell* __restrict__ sibling,
                                              const NodeSums& node, const NodeSearch& search, const Rules& rules,
                                              Split& split) {
  const FeatureLane& lane = own.lane;
  Sums total = team.total(subtract_and_sum(own, sibling));
  if (lane.omitted_bin >= 0) {
    if (own.first <= lane.omitted_bin && lane.omitted_bin < own.end) {
      own[lane.omitted_bin].gradient += search.gradient - total.gradient;
      own[lane.omitted_bin].hessian += search.hessian - total.hessian;
    }
    total = {search.gradient, search.hessian};
  }

  double unsplit_gain = leaf_gain({node.gradient, node.hessian, node.rows}, node.output, rules);
  Threshold best = {unsplit_gain + rules.min_gain, {}, -1};
  int bins = lane.flags & IS_CATEGORICAL ? 0 : lane.num_bins;
  bool nan_picks_side = (lane.flags & HAS_NAN_BIN) && bins > 2;
  bool sweeps_up = nan_picks_side || (lane.flags & ZERO_IS_MISSING);
  sweep_bins<true>(team, own, 1, bins - nan_picks_side, 0, node, search, rules, best);
  if (team.anyone(sweeps_up)) {
    // If the first bin is the commonest, LightGBM gives it all the rows that the other bins' estimates leave.
    bool takes_rest = nan_picks_side && (lane.flags & FIRST_BIN_IS_COMMONEST);
    i64 counted = team.total(sum_bins(own, own.first, takes_rest ? own.end : 0, -1, node)).rows;
    i64 uncounted = takes_rest ? node.rows - counted : 0;
    sweep_bins<false>(team, own, 0, sweeps_up ? bins - 1 : 0, uncounted, node, search, rules, best);
  }
  int winner = winning_segment(team, best);

  split = {0.0, 0, 0, 0, total.gradient, total.hessian, node.rows, NO_FEATURE};
  if (total.gradient != search.gradient || total.hessian != search.hessian) {
    split.gain = INFINITE, split.feature = lane.feature, split.kind = WRONG_SUMS;
  } else if (winner >= 0 && lane.gain_factor > 0.0f) {
    split.gain = best.gain - unsplit_gain, split.feature = lane.feature, split.threshold = best.bin;
    split.left_gradient = best.left.gradient, split.left_hessian = best.left.hessian, split.left_rows = best.left.rows;
    split.missing_left = best.downward && (sweeps_up || !(lane.flags & HAS_NAN_BIN));
    split.gain = scaled_gain(split.gain, lane.gain_factor * (direction_of(lane) ? search.monotone_factor : 1.0), rules);
  }
  return max(winner, 0);
}

// `segments` is a power of two, and at most the warps of a block.
extern "C" __global__ void __launch_bounds__(SEARCH_THREADS, 2)
    search_bands(const FeatureLane* __restrict__ lanes, const i64* __restrict__ band_cells, int first_band,
                 int end_band, Cell* histograms, i64 slot_cells, i64 panel_first_cell,
                 const NodeSearch* __restrict__ searches, const i64* __restrict__ bucket_rows, Rules rules, u32* masks,
                 const u32* __restrict__ allowed, i64 mask_words, Split* candidates, int* feature_gains, int segments) {
  __shared__ Split splits[SEARCH_THREADS];
  __shared__ NodeSearch search;
  __shared__ NodeSums node;
  Split& thread_best = splits[threadIdx.x];
  thread_best = {};
  thread_best.feature = NO_FEATURE;
  if (threadIdx.x == 0) search = searches[blockIdx.y], node = node_sums(search, bucket_rows, rules);
  __syncthreads();

  // The histogram of a node that is too small to split is never read again, and so needs no subtraction or check.
  bool is_large = node.rows >= 2 * rules.min_rows;
  if (!is_large) thread_best = {0.0, 0, 0, 0, search.gradient, search.hessian, node.rows, NO_FEATURE};
  Team team(segments);
  int lane_index = threadIdx.x % WARP, bands_at_once = SEARCH_THREADS / WARP / segments;
  for (int first = first_band + blockIdx.x * bands_at_once; first < end_band; first += gridDim.x * bands_at_once) {
    int band = first + threadIdx.x / WARP / segments;
    bool is_searched = is_large && band < end_band && masks[search.parent_mask * mask_words + band] >> lane_index & 1;
    bool splittable = false;
    if (team.anyone(is_searched)) {
      FeatureLane lane = is_searched ? lanes[(i64)band * WARP + lane_index] : FeatureLane{NO_FEATURE, 0, 0, 0, -1};
      Cell* cells = histograms + (is_searched ? band_cells[band] - panel_first_cell + lane.first_cell : 0);
      const Cell* sibling = search.sibling_slot >= 0 ? cells + search.sibling_slot * slot_cells : nullptr;
      int each = (lane.num_bins + segments - 1) / segments, start = each * team.segment;
      Segment own = {cells + search.slot * slot_cells, lane, start, min(start + each, lane.num_bins)};
      Split split;
      bool has_result = search_feature(team, own, sibling, node, search, rules, split) == team.segment && is_searched;
      splittable = is_searched && split.feature != NO_FEATURE;
      if (has_result &&
          (split.kind == WRONG_SUMS || may_win(search, lane.feature, allowed, mask_words, band, lane_index))) {
        if (feature_gains && splittable)
          raise_gain(&feature_gains[(search.gain_line * mask_words + band) * WARP + lane_index], split.gain);
        if (beats(split, thread_best)) thread_best = split;
      }
    }
    u32 mask = __ballot_sync(WHOLE_WARP, splittable);
    if (lane_index == 0 && team.segment == 0 && band < end_band) masks[search.mask * mask_words + band] = mask;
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
