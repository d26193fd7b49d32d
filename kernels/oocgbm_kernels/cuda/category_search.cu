// LightGBM's search for the best set of categories. Every floating-point step repeats cpu/category_search.py.
//
// A warp searches one feature of one node (blockIdx.y). Its lanes share out the bins, and then all take the same
// steps. Only the first few categories in order of mean gradient are ever tried, so they are selected, not sorted.

#include "gains.cuh"

// A bin's place in the order in which categories join the left side. Bin 0 means that there is no such bin.
struct Rank {
  double key;
  int bin;
};

// Walks a feature's bins by rising (sign 1) or falling (sign -1) mean gradient. Lane i keeps the next of the bins
// 1 + i, 33 + i, ...; when that one is taken, the whole warp looks for its successor.
class CategoryOrder {
 public:
  __device__ CategoryOrder(const Cell* cells, const FeatureLane& lane, int sign, const NodeSums& node,
                           const NodeSearch& search, const Rules& rules)
      : cells_(cells), num_bins_(lane.num_bins), step_(step_of(lane)), sign_(sign), node_(node), search_(search),
        rules_(rules) {
    int lane_count = 0;
    lane_next_ = first_after({0.0, 0}, 1 + threadIdx.x % WARP, WARP, lane_count);
    count = warp_sum(lane_count);
  }

  __device__ int next() {
    Rank chosen = warp_first(lane_next_);
    int owner = (chosen.bin - 1) % WARP, lane = threadIdx.x % WARP, unused = 0;
    Rank successor = warp_first(first_after(chosen, 1 + owner + lane * WARP, WARP * WARP, unused));
    if (lane == owner) lane_next_ = successor;
    return chosen.bin;
  }

  int count;  // This many bins have enough rows to take part.

 private:
  __device__ bool precedes(const Rank& one, const Rank& other) const {
    if (one.bin == 0 || other.bin == 0) return other.bin == 0;
    return one.key != other.key ? one.key < other.key : sign_ * one.bin < sign_ * other.bin;
  }

  __device__ Rank first_after(const Rank& previous, int first_bin, int step, int& counted) const {
    Rank first = {0.0, 0};
    for (int bin = first_bin; bin < num_bins_; bin += step) {
      Cell cell = cells_[bin * step_];
      if ((double)estimate_rows(cell.hessian, node_.rows_per_hessian) < rules_.cat_smooth) continue;
      counted++;
      double weight = (double)cell.hessian * search_.hessian_unit + rules_.cat_smooth;
      Rank rank = {weight > 0.0 ? sign_ * ((double)cell.gradient * search_.gradient_unit / weight) : 0.0, bin};
      if ((previous.bin == 0 || precedes(previous, rank)) && precedes(rank, first)) first = rank;
    }
    return first;
  }

  __device__ Rank warp_first(Rank rank) const {
    for (int distance = WARP / 2; distance > 0; distance /= 2) {
      Rank other = {__shfl_xor_sync(WHOLE_WARP, rank.key, distance), __shfl_xor_sync(WHOLE_WARP, rank.bin, distance)};
      if (precedes(other, rank)) rank = other;
    }
    return rank;
  }

  const Cell* cells_;
  int num_bins_, step_, sign_;
  const NodeSums& node_;
  const NodeSearch& search_;
  const Rules& rules_;
  Rank lane_next_;
};

// Puts the split that has `left` and `rows` on its left side into `best`, if it gains more.
__device__ __forceinline__ void consider(Cell left, i64 rows, int kind, int threshold, const NodeSums& node,
                                         const NodeSearch& search, const Rules& rules, Split& best) {
  double left_hessian = (double)left.hessian * search.hessian_unit + EPSILON;
  double right_hessian = (double)(search.hessian - left.hessian) * search.hessian_unit + EPSILON;
  double gain = split_gain(
      {(double)left.gradient * search.gradient_unit, left_hessian, rows},
      {(double)(search.gradient - left.gradient) * search.gradient_unit, right_hessian, node.rows - rows}, 0,
      node.output, search, rules);
  if (!(gain > best.gain)) return;
  best.gain = gain;
  best.left_gradient = left.gradient;
  best.left_hessian = left.hessian;
  best.left_rows = rows;
  best.kind = kind;
  best.threshold = threshold;
}

__device__ __forceinline__ bool is_large_enough(i64 hessian, i64 rows, const NodeSearch& search, const Rules& rules) {
  return rows >= rules.min_rows && (double)hessian * search.hessian_unit + EPSILON >= rules.min_hessian;
}

__device__ Split search_feature(const Cell* cells, const FeatureLane& lane, const NodeSums& node,
                                const NodeSearch& search, const Rules& rules) {
  double unsplit_gain = rules.path_smooth > 0.0 ? gain_at(node.gradient, node.hessian, node.output, rules)
                                                : leaf_gain({node.gradient, node.hessian, node.rows}, 0.0, rules);
  Split best = {unsplit_gain + rules.min_gain, 0, 0, 0, search.gradient, search.hessian, node.rows};
  if (lane.num_bins <= rules.most_one_hot_bins) {
    int only = only_split(search, lane.feature, lane.num_bins - 1);
    for (int bin = 1; bin < lane.num_bins; bin++) {
      if (only >= 0 && bin - 1 != only) continue;
      Cell left = cells[bin * step_of(lane)];
      i64 rows = estimate_rows(left.hessian, node.rows_per_hessian);
      if (is_large_enough(left.hessian, rows, search, rules) &&
          is_large_enough(search.hessian - left.hessian, node.rows - rows, search, rules))
        consider(left, rows, ONE_CATEGORY, bin, node, search, rules, best);
    }
  } else {
    Rules penalised = rules;
    penalised.lambda_l2 += rules.cat_l2;
    for (int kind = LOWEST_CATEGORIES; kind <= HIGHEST_CATEGORIES; kind++) {
      CategoryOrder order(cells, lane, kind == LOWEST_CATEGORIES ? 1 : -1, node, search, rules);
      Cell left = {0, 0};
      i64 rows = 0, tried_rows = 0;
      int largest = min(rules.most_left_categories, (i64)(order.count + 1) / 2);
      int only = only_split(search, lane.feature, largest - 1);
      for (int size = 1; size <= largest; size++) {
        Cell cell = cells[order.next() * step_of(lane)];
        left = {left.gradient + cell.gradient, left.hessian + cell.hessian};
        rows += estimate_rows(cell.hessian, node.rows_per_hessian);
        if (!is_large_enough(left.hessian, rows, search, rules)) continue;
        if (node.rows - rows < rules.min_group_rows ||
            !is_large_enough(search.hessian - left.hessian, node.rows - rows, search, rules))
          break;
        if (rows - tried_rows < rules.min_group_rows) continue;
        tried_rows = rows;
        if (only < 0 || size - 1 == only) consider(left, rows, kind, size, node, search, penalised, best);
      }
    }
  }
  best.feature = best.kind == BY_THRESHOLD ? NO_FEATURE : lane.feature;
  best.gain = best.feature == NO_FEATURE ? 0.0 : best.gain - unsplit_gain;
  return best;
}

#define FOR_WARPS(place, first, end)                                                        \
  for (i64 place = (first) + (blockIdx.x * blockDim.x + threadIdx.x) / WARP; place < (end); \
       place += gridDim.x * blockDim.x / WARP)

// Searches the categorical features. search_bands has already subtracted the siblings, and written masks that hold
// only the numerical features.
extern "C" __global__ void __launch_bounds__(SEARCH_THREADS)
    search_categories(const FeatureLane* __restrict__ lanes, const i64* __restrict__ band_cells, int first_band,
                      int end_band, const Cell* __restrict__ histograms, i64 slot_cells, i64 panel_first_cell,
                      const NodeSearch* __restrict__ searches, const i64* __restrict__ bucket_rows, Rules rules,
                      u32* masks, const u32* __restrict__ allowed, i64 mask_words, Split* candidates,
                      int* feature_gains) {
  __shared__ Split splits[SEARCH_THREADS];
  Split& thread_best = splits[threadIdx.x];
  thread_best = {};
  thread_best.feature = NO_FEATURE;
  NodeSearch search = searches[blockIdx.y];
  NodeSums node = node_sums(search, bucket_rows, rules);
  histograms += search.slot * slot_cells - panel_first_cell;
  FOR_WARPS(place, (i64)first_band * WARP, (i64)end_band * WARP) {
    FeatureLane lane = lanes[place];
    i64 band = place / WARP;
    u32 bit = 1u << place % WARP;
    if (!(lane.flags & IS_CATEGORICAL) || !(masks[search.parent_mask * mask_words + band] & bit)) continue;
    Split split = search_feature(histograms + band_cells[band] + lane.first_cell, lane, node, search, rules);
    if (split.feature == NO_FEATURE || threadIdx.x % WARP != 0) continue;
    atomicOr(&masks[search.mask * mask_words + band], bit);
    if (!may_win(search, lane.feature, allowed, mask_words, band, place % WARP)) continue;
    if (feature_gains) raise_gain(&feature_gains[search.gain_line * mask_words * WARP + place], split.gain);
    if (beats(split, thread_best)) thread_best = split;
  }
  reduce(splits);
  if (threadIdx.x == 0) candidates[(i64)blockIdx.y * gridDim.x + blockIdx.x] = splits[0];
}

// Fills `categories` with the left bins of each best split that is on many categories of one of the panel's features.
extern "C" __global__ void __launch_bounds__(SEARCH_THREADS)
    list_categories(const FeatureLane* __restrict__ lanes, const i64* __restrict__ band_cells, int first_band,
                    int end_band, const Cell* __restrict__ histograms, i64 slot_cells, i64 panel_first_cell,
                    const NodeSearch* __restrict__ searches, const i64* __restrict__ bucket_rows, Rules rules,
                    const Split* __restrict__ best, int* categories, int most_categories) {
  Split split = best[blockIdx.y];
  if (split.kind != LOWEST_CATEGORIES && split.kind != HIGHEST_CATEGORIES) return;
  NodeSearch search = searches[blockIdx.y];
  NodeSums node = node_sums(search, bucket_rows, rules);
  histograms += search.slot * slot_cells - panel_first_cell;
  FOR_WARPS(place, (i64)first_band * WARP, (i64)end_band * WARP) {
    FeatureLane lane = lanes[place];
    if (lane.feature != split.feature) continue;
    CategoryOrder order(histograms + band_cells[place / WARP] + lane.first_cell, lane,
                        split.kind == LOWEST_CATEGORIES ? 1 : -1, node, search, rules);
    for (int index = 0; index < split.threshold; index++) {
      int bin = order.next();
      if (threadIdx.x % WARP == 0) categories[(i64)blockIdx.y * most_categories + index] = bin;
    }
  }
}
