// LightGBM's search for the best set of categories. Every floating-point step repeats cpu/category_search.py.
//
// A *team* of threads searches one feature of one node (blockIdx.y): a warp, or a whole block for a feature of many
// bins. The threads share out the bins, and then all take the same steps. Only the first few categories in order of
// mean gradient are ever tried, so they are selected, not sorted.

#include "gains.cuh"

const int MOST_BINS = 1 << 16;

// A bin's place in the order in which categories join the left side. Bin 0 means that there is no such bin.
struct Rank {
  double key;
  int bin, counted;  // The bin is the first of this many that have enough rows.
};

// Walks a feature's bins by rising (sign 1) or falling (sign -1) mean gradient. Thread i keeps the next of the bins
// 1 + i, 1 + i + TEAM, ...; when that one is taken, the whole team looks for its successor.
template <int TEAM>
class CategoryOrder {
 public:
  __device__ CategoryOrder(const Cell* cells, const FeatureLane& lane, int sign, const NodeSums& node,
                           const NodeSearch& search, const Rules& rules)
      : cells_(cells), num_bins_(lane.num_bins), step_(step_of(lane)), sign_(sign), node_(node), search_(search),
        rules_(rules) {
    own_next_ = first_after({0.0, 0}, 1 + threadIdx.x % TEAM, TEAM);
    count = team_first(own_next_).counted;
  }

  __device__ int next() {
    Rank chosen = team_first(own_next_);
    int owner = (chosen.bin - 1) % TEAM, member = threadIdx.x % TEAM;
    Rank successor = team_first(first_after(chosen, 1 + owner + member * TEAM, TEAM * TEAM));
    if (member == owner) own_next_ = successor;
    return chosen.bin;
  }

  int count;  // This many bins have enough rows to take part.

 private:
  __device__ bool precedes(const Rank& one, const Rank& other) const {
    if (one.bin == 0 || other.bin == 0) return other.bin == 0;
    return one.key != other.key ? one.key < other.key : sign_ * one.bin < sign_ * other.bin;
  }

  __device__ Rank first_of(const Rank& one, const Rank& other) const {
    bool is_other = precedes(other, one);
    return {is_other ? other.key : one.key, is_other ? other.bin : one.bin, one.counted + other.counted};
  }

  __device__ Rank first_after(const Rank& previous, int first_bin, int step) const {
    Rank first = {};
    for (; first_bin < num_bins_; first_bin += BINS_AT_ONCE * step) {
      Cell cells[BINS_AT_ONCE];
#pragma unroll
      for (int i = 0; i < BINS_AT_ONCE; i++) cells[i] = cells_[min(first_bin + i * step, num_bins_ - 1) * step_];
#pragma unroll
      for (int i = 0; i < BINS_AT_ONCE; i++) {
        int bin = first_bin + i * step;
        if (bin >= num_bins_ || (double)estimate_rows(cells[i].hessian, node_.rows_per_hessian) < rules_.cat_smooth)
          continue;
        double weight = (double)cells[i].hessian * search_.hessian_unit + rules_.cat_smooth;
        Rank rank = {weight > 0.0 ? sign_ * ((double)cells[i].gradient * search_.gradient_unit / weight) : 0.0, bin, 1};
        if (previous.bin == 0 || precedes(previous, rank)) first = first_of(first, rank);
      }
    }
    return first;
  }

  __device__ Rank team_first(Rank rank) const {
    for (int distance = WARP / 2; distance > 0; distance /= 2) {
      Rank other = {__shfl_xor_sync(WHOLE_WARP, rank.key, distance), __shfl_xor_sync(WHOLE_WARP, rank.bin, distance),
                    __shfl_xor_sync(WHOLE_WARP, rank.counted, distance)};
      rank = first_of(rank, other);
    }
    if (TEAM == WARP) return rank;
    __shared__ Rank by_warp[TEAM / WARP];
    __syncthreads();
    if (threadIdx.x % WARP == 0) by_warp[threadIdx.x / WARP] = rank;
    __syncthreads();
    rank = by_warp[0];
    for (int warp = 1; warp < TEAM / WARP; warp++) rank = first_of(rank, by_warp[warp]);
    return rank;
  }

  const Cell* cells_;
  int num_bins_, step_, sign_;
  const NodeSums& node_;
  const NodeSearch& search_;
  const Rules& rules_;
  Rank own_next_;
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

template <int TEAM>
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
      CategoryOrder<TEAM> order(cells, lane, kind == LOWEST_CATEGORIES ? 1 : -1, node, search, rules);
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
  best.gain = best.feature == NO_FEATURE ? 0.0 : scaled_gain(best.gain - unsplit_gain, lane.gain_factor, rules);
  return best;
}

#define FOR_TEAMS(place, team, first, end)                                                  \
  for (i64 place = (first) + (blockIdx.x * blockDim.x + threadIdx.x) / (team); place < (end); \
       place += gridDim.x * blockDim.x / (team))

// Searches the categorical features. Those of over `most_warp_bins` bins take a block each. search_bands has already
// subtracted the siblings, and written masks that hold only the numerical features.
extern "C" __global__ void __launch_bounds__(SEARCH_THREADS)
    search_categories(const FeatureLane* __restrict__ lanes, const i64* __restrict__ band_cells, int first_band,
                      int end_band, const Cell* __restrict__ histograms, i64 slot_cells, i64 panel_first_cell,
                      const NodeSearch* __restrict__ searches, const i64* __restrict__ bucket_rows, Rules rules,
                      u32* masks, const u32* __restrict__ allowed, i64 mask_words, Split* candidates,
                      int* feature_gains, int most_warp_bins) {
  __shared__ Split splits[SEARCH_THREADS];
  Split& thread_best = splits[threadIdx.x];
  thread_best = {};
  thread_best.feature = NO_FEATURE;
  NodeSearch search = searches[blockIdx.y];
  NodeSums node = node_sums(search, bucket_rows, rules);
  histograms += search.slot * slot_cells - panel_first_cell;
  auto visit = [&](i64 place, bool as_block) {
    FeatureLane lane = lanes[place];
    i64 band = place / WARP;
    u32 bit = 1u << place % WARP;
    if (!(lane.flags & IS_CATEGORICAL) || (lane.num_bins > most_warp_bins) != as_block) return;
    if (!(masks[search.parent_mask * mask_words + band] & bit) || lane.gain_factor == 0.0f) return;
    const Cell* cells = histograms + band_cells[band] + lane.first_cell;
    Split split = as_block ? search_feature<SEARCH_THREADS>(cells, lane, node, search, rules)
                           : search_feature<WARP>(cells, lane, node, search, rules);
    if (split.feature == NO_FEATURE || threadIdx.x % (as_block ? SEARCH_THREADS : WARP) != 0) return;
    atomicOr(&masks[search.mask * mask_words + band], bit);
    if (!may_win(search, lane.feature, allowed, mask_words, band, place % WARP)) return;
    if (feature_gains) raise_gain(&feature_gains[search.gain_line * mask_words * WARP + place], split.gain);
    if (beats(split, thread_best)) thread_best = split;
  };
  i64 first = (i64)first_band * WARP, end = (i64)end_band * WARP;
  if (most_warp_bins < MOST_BINS) FOR_TEAMS(place, SEARCH_THREADS, first, end) visit(place, true);
  FOR_TEAMS(place, WARP, first, end) visit(place, false);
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
  __shared__ i64 found;
  if (threadIdx.x == 0) found = -1;
  __syncthreads();
  for (i64 place = (i64)first_band * WARP + blockIdx.x * blockDim.x + threadIdx.x; place < (i64)end_band * WARP;
       place += gridDim.x * blockDim.x)
    if (lanes[place].feature == split.feature) found = place;
  __syncthreads();
  if (found < 0) return;
  CategoryOrder<SEARCH_THREADS> order(histograms + band_cells[found / WARP] + lanes[found].first_cell, lanes[found],
                                      split.kind == LOWEST_CATEGORIES ? 1 : -1, node, search, rules);
  for (int index = 0; index < split.threshold; index++) {
    int bin = order.next();
    if (threadIdx.x == 0) categories[(i64)blockIdx.y * most_categories + index] = bin;
  }
}
