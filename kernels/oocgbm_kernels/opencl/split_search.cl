// LightGBM's search for the best threshold, for devices with float64. An item searches one feature of one node, which
// is GROUP_Y. Every floating-point step repeats cpu/split_search.py operation for operation.

#take records.cuh: NO_FEATURE HAS_NAN_BIN FIRST_BIN_IS_COMMONEST IS_CATEGORICAL INCREASING ZERO_IS_MISSING
#take records.cuh: SplitKind FeatureLane NodeSearch Split step_of
#take gains.cuh: EPSILON BINS_AT_ONCE INFINITE Rules shrink plain_output gain_at Side smoothed_output leaf_gain
#take gains.cuh: split_gain scaled_gain only_split may_win estimate_rows NodeSums node_sums beats
#take split_search.cu: direction_of

// Returns the sums of a feature's bins. With `sibling`, its cells hold the parent's bins at first, and then the node's.
static inline long2 subtract_and_sum(global long2* cells, global const long2* sibling, FeatureLane lane) {
  long2 sum = (long2)(0);
  for (int first = 0; first < lane.num_bins; first += BINS_AT_ONCE) {
    // All the loads come before any store, so that they wait for memory together.
    long2 own[BINS_AT_ONCE], others[BINS_AT_ONCE];
#pragma unroll
    for (int i = 0; i < BINS_AT_ONCE; i++) {
      int bin = first + i;
      own[i] = bin < lane.num_bins ? cells[bin * step_of(lane)] : (long2)(0);
      // The sibling's search may be filling its omitted bin.
      others[i] = bin < lane.num_bins && sibling && bin != lane.omitted_bin ? sibling[bin * step_of(lane)] : (long2)(0);
    }
#pragma unroll
    for (int i = 0; i < BINS_AT_ONCE; i++) {
      if (others[i].x | others[i].y) cells[(first + i) * step_of(lane)] = own[i] - others[i];
      sum += own[i] - others[i];
    }
  }
  return sum;
}

// Tries thresholds by moving the bins [low, high) one by one to the near side of the split, which is the right one when
// going `downward`, and starts with `rows`. If zero counts as missing, its bin stays on the far side. Returns `best`,
// or the split that beats its gain, which still includes that of the unsplit node.
static inline Split sweep_bins(global const long2* cells, FeatureLane lane, bool downward, int low, int high, i64 rows,
                               NodeSums node, NodeSearch search, Rules rules, Split best) {
  int zero_bin = lane.flags & ZERO_IS_MISSING ? lane.flags >> ZERO_BIN_SHIFT : -1;
  int only_threshold = only_split(search, lane.feature, lane.num_bins - 2);
  int move = downward ? -1 : 1, first = downward ? high - 1 : low;
  long2 moved = (long2)(0), next = low < high ? cells[first * step_of(lane)] : (long2)(0);
  // The steps are counted, since NVIDIA's compiler ends a downward loop early that compares `bin` with both bounds.
  for (int bin = first, steps = high - low; steps > 0; steps--, bin += move) {
    long2 cell = next;
    next = cells[(bin + move) * step_of(lane)];
    // An empty bin only repeats the gain of the threshold before.
    if (bin == zero_bin || (bin != first && !(cell.x | cell.y) && only_threshold < 0)) continue;
    moved += cell;
    rows += estimate_rows(cell.y, node.rows_per_hessian);
    long2 rest = (long2)(search.gradient, search.hessian) - moved;
    Side near = {(double)moved.x * search.gradient_unit, (double)moved.y * search.hessian_unit + EPSILON, rows};
    Side far = {(double)rest.x * search.gradient_unit, (double)rest.y * search.hessian_unit + EPSILON,
                node.rows - rows};
    if (near.rows < rules.min_rows || near.hessian < rules.min_hessian) continue;
    if (far.rows < rules.min_rows || far.hessian < rules.min_hessian) break;
    int threshold = downward ? bin - 1 : bin;
    if (only_threshold >= 0 && threshold != only_threshold) continue;
    double gain = split_gain(near, far, move * direction_of(lane), node.output, search, rules);
    if (gain > best.gain) {
      best.gain = gain, best.feature = lane.feature, best.threshold = threshold, best.missing_left = downward;
      best.left_gradient = downward ? rest.x : moved.x, best.left_hessian = downward ? rest.y : moved.y;
      best.left_rows = downward ? far.rows : rows;
    }
  }
  return best;
}

static inline Split no_split(i64 gradient, i64 hessian, i64 rows) {
  Split split = {0.0, 0, 0, 0, gradient, hessian, rows, NO_FEATURE, 0, 0, BY_THRESHOLD};
  return split;
}

static inline Split search_feature(global long2* cells, global const long2* sibling, FeatureLane lane, NodeSums node,
                                   NodeSearch search, Rules rules) {
  long2 total = subtract_and_sum(cells, sibling, lane), expected = (long2)(search.gradient, search.hessian);
  if (lane.omitted_bin >= 0) cells[lane.omitted_bin] += expected - total, total = expected;
  Split none = no_split(total.x, total.y, node.rows), best = none;
  if (total.x != expected.x || total.y != expected.y) {
    best.gain = INFINITE, best.feature = lane.feature, best.kind = WRONG_SUMS;
    return best;
  }

  Side whole = {node.gradient, node.hessian, node.rows};
  double unsplit_gain = leaf_gain(whole, node.output, rules);
  best.gain = unsplit_gain + rules.min_gain;
  int bins = lane.num_bins;
  bool nan_picks_side = (lane.flags & HAS_NAN_BIN) && bins > 2;
  bool sweeps_up = nan_picks_side || (lane.flags & ZERO_IS_MISSING);
  best = sweep_bins(cells, lane, true, 1, bins - nan_picks_side, 0, node, search, rules, best);
  if (sweeps_up) {
    // If the first bin is the commonest, LightGBM gives it all the rows that the other bins' estimates leave.
    bool takes_rest = nan_picks_side && (lane.flags & FIRST_BIN_IS_COMMONEST);
    i64 uncounted = takes_rest ? node.rows : 0;
    for (int bin = 0; takes_rest && bin < bins; bin++)
      uncounted -= estimate_rows(cells[bin * step_of(lane)].y, node.rows_per_hessian);
    best = sweep_bins(cells, lane, false, 0, bins - 1, uncounted, node, search, rules, best);
  }
  if (best.feature == NO_FEATURE || !(lane.gain_factor > 0.0f)) return none;
  best.missing_left = best.missing_left && (sweeps_up || !(lane.flags & HAS_NAN_BIN));
  double factor = lane.gain_factor * (direction_of(lane) ? search.monotone_factor : 1.0);
  best.gain = scaled_gain(best.gain - unsplit_gain, factor, rules);
  return best;
}

// Writes the best of the items' `own` splits to `target`. Every item must call this, once.
static inline void keep_best(Split own, local Split* splits, global Split* target) {
  const int JUDGES = 16;
  splits[ITEM] = own;
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int other = ITEM + JUDGES; ITEM < JUDGES && other < ITEMS; other += JUDGES)
    if (beats(splits[other], splits[ITEM])) splits[ITEM] = splits[other];
  barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
  if (ITEM != 0) return;
  int winner = 0;
  for (int other = 1; other < JUDGES; other++)
    if (beats(splits[other], splits[winner])) winner = other;
  *target = splits[winner];
}

// Each 32 items take a band, so that their loads are contiguous. No feature may be categorical.
kernel void search_bands(global const FeatureLane* lanes, global const i64* band_cells, int first_band, int end_band,
                         global long2* histograms, i64 slot_cells, i64 panel_first_cell,
                         global const NodeSearch* searches, global const i64* bucket_rows, Rules rules,
                         global u32* masks, global const u32* allowed, i64 mask_words, global Split* candidates,
                         global int* feature_gains) {
  local Split splits[ITEMS];
  local u32 splittable[ITEMS / GROUP_BYTES];
  NodeSearch search = searches[GROUP_Y];
  NodeSums node = node_sums(search, bucket_rows, rules);
  // The histogram of a node that is too small to split is never read again, and so needs no subtraction or check.
  bool is_large = node.rows >= 2 * rules.min_rows;
  Split best = is_large ? no_split(0, 0, 0) : no_split(search.gradient, search.hessian, node.rows);
  const int BANDS = ITEMS / GROUP_BYTES, lane_index = ITEM % GROUP_BYTES, own_band = ITEM / GROUP_BYTES;
  for (int first = first_band + GROUP_X * BANDS; first < end_band; first += get_num_groups(0) * BANDS) {
    i64 band = first + own_band;
    if (lane_index == 0) splittable[own_band] = 0;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (is_large && band < end_band && masks[search.parent_mask * mask_words + band] >> lane_index & 1) {
      FeatureLane lane = lanes[band * GROUP_BYTES + lane_index];
      global long2* cells = histograms + band_cells[band] - panel_first_cell + lane.first_cell;
      global const long2* sibling = search.sibling_slot >= 0 ? cells + search.sibling_slot * slot_cells : 0;
      Split split = search_feature(cells + search.slot * slot_cells, sibling, lane, node, search, rules);
      if (split.feature != NO_FEATURE) atomic_or(splittable + own_band, 1u << lane_index);
      if (split.kind == WRONG_SUMS || may_win(search, lane.feature, allowed, mask_words, band, lane_index)) {
        // Gains are never negative, so comparing their bits as integers compares the gains.
        if (feature_gains && split.feature != NO_FEATURE)
          atomic_max(feature_gains + (search.gain_line * mask_words + band) * GROUP_BYTES + lane_index,
                     as_int((float)fmax(split.gain, 1e-37)));
        if (beats(split, best)) best = split;
      }
    }
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    if (lane_index == 0 && band < end_band) masks[search.mask * mask_words + band] = splittable[own_band];
  }
  keep_best(best, splits, candidates + GROUP_Y * get_num_groups(0) + GROUP_X);
}

// Each work-group merges one node's `count` candidates into its best split so far.
kernel void merge_candidates(global const Split* candidates, int count, global Split* best) {
  local Split splits[ITEMS];
  Split own = best[GROUP_X];
  candidates += (i64)GROUP_X * count;
  FOR_GROUP(i, count) if (beats(candidates[i], own)) own = candidates[i];
  keep_best(own, splits, best + GROUP_X);
}
