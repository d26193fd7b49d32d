// Sends rows down the trees, and lists the rows of the nodes that need a histogram. GROUP_Y is always the tree.

#take partition.cu: ROWS_PER_THREAD contains

kernel void start_trees(global int* nodes, int rows, i64 first_row, global const i64* row_numbers,
                        global const u8* selected, u64 bag_key, u64 bag_threshold, global const float2* gradients,
                        global const float2* scales, global i64* totals, global i64* node_sums) {
  local i64 scratch[ITEMS];
  float2 scale = scales[GROUP_Y];
  i64 gradient = 0, hessian = 0, left_out = 0;
  FOR_GRID(row, rows) {
    float2 value = gradients[GROUP_Y * rows + row];
    bool is_drawn = hash_row(bag_key, row_numbers ? row_numbers[row] : first_row + row) >> 32 < bag_threshold;
    bool is_in = is_drawn && (!selected || selected[row]) && as_uint(value.y) != DROPPED_HESSIAN;
    nodes[GROUP_Y * rows + row] = !is_in;
    left_out += !is_in;
    if (is_in) gradient += to_fixed_point(value.x, scale.x), hessian += to_fixed_point(value.y, scale.y);
  }
  add_group_sum(totals + 2 * GROUP_Y, gradient, scratch);
  add_group_sum(totals + 2 * GROUP_Y + 1, hessian, scratch);
  add_group_sum(node_sums + GROUP_Y, left_out, scratch);
}

// Follows the routes from `node`, and returns the last node that the row reaches.
static inline int descend(const Arenas* arenas, global const i64* strips, global const Route* routes,
                          global const int* sets, i64 row, int node) {
  while (routes[node].left_child != 0) {
    Route route = routes[node];
    // No feature crosses an aligned 4-byte word.
    u32 word = ((global const u32*)at(arenas, strips[route.strip] + row * route.width))[route.bit_offset >> 5];
    int bin = word >> (route.bit_offset & 31) & ((1 << route.bits) - 1);
    bool left = route.left_set ? contains(sets + route.left_set, bin)
                               : (bin <= route.threshold) != (bin == route.flipped_bin);
    node = route.left_child + !left;
  }
  return node;
}

kernel void route_rows(Arenas arenas, global const i64* strips, global const Route* routes, global const int* sets,
                       int node_count, global int* nodes, int rows, global i64* node_sums) {
  local i64 scratch[ITEMS];
  nodes += GROUP_Y * rows;
  i64 change = 0;
  FOR_GRID(row, rows) {
    int word = nodes[row];
    int moved = 2 * (descend(&arenas, strips, routes + GROUP_Y * node_count, sets, row, node_of(word)) - node_of(word));
    if (moved) nodes[row] = word + moved;
    change += moved;
  }
  add_group_sum(node_sums + GROUP_Y, change, scratch);
}

// Listing is a counting sort in three launches: count_buckets, place_buckets, scatter_rows. The order within a bucket
// varies from run to run, which does not change integer sums.

// Returns the bucket of a row of this work-group's tree, or -1 if it is not listed or does not exist.
static inline int bucket_of(global const int* nodes, int rows, global const int* node_buckets, int node_count,
                            int row) {
  int word = row < rows ? nodes[GROUP_Y * rows + row] : 1;
  return in_bag(word) ? node_buckets[GROUP_Y * node_count + node_of(word)] : -1;
}

kernel void count_buckets(global const int* nodes, int rows, global const int* node_buckets, int node_count,
                          int bucket_count, global int* totals, local int* counts) {
  FOR_GROUP(bucket, bucket_count) counts[bucket] = 0;
  barrier(CLK_LOCAL_MEM_FENCE);
  FOR_GRID(row, rows) {
    int bucket = bucket_of(nodes, rows, node_buckets, node_count, row);
    if (bucket >= 0) atomic_inc(counts + bucket);
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  FOR_GROUP(bucket, bucket_count) if (counts[bucket]) atomic_add(totals + bucket, counts[bucket]);
}

// One work-group turns `counts` into each bucket's first place in the list, and leaves zeros for the next listing.
kernel void place_buckets(global int* counts, int bucket_count, global int* cursors, global int* bucket_starts,
                          global i64* bucket_rows) {
  local int scratch[ITEMS];
  int each = (bucket_count + ITEMS - 1) / ITEMS, first = ITEM * each, last = min(first + each, bucket_count), own = 0;
  for (int bucket = first; bucket < last; bucket++) own += counts[bucket];
  int placed = sum_before(own, scratch);
  for (int bucket = first; bucket < last; bucket++) {
    cursors[bucket] = bucket_starts[bucket] = placed;
    bucket_rows[bucket] += counts[bucket];
    placed += counts[bucket];
    counts[bucket] = 0;
  }
  if (ITEM == ITEMS - 1) bucket_starts[bucket_count] = placed;
}

// A work-group ranks its rows within each bucket, and then claims one range of each bucket's list for them.
kernel void scatter_rows(global const int* nodes, int rows, global const int* node_buckets, int node_count,
                         int bucket_count, global const float2* gradients, global int* cursors, global int* listed_rows,
                         global float2* listed_gradients, local int* places) {
  FOR_GROUP(bucket, bucket_count) places[bucket] = 0;
  barrier(CLK_LOCAL_MEM_FENCE);
  int first_row = GROUP_X * ITEMS * ROWS_PER_THREAD + ITEM, buckets[ROWS_PER_THREAD], ranks[ROWS_PER_THREAD];
#pragma unroll
  for (int i = 0; i < ROWS_PER_THREAD; i++)
    buckets[i] = bucket_of(nodes, rows, node_buckets, node_count, first_row + i * ITEMS);
#pragma unroll
  for (int i = 0; i < ROWS_PER_THREAD; i++) ranks[i] = buckets[i] < 0 ? 0 : atomic_inc(places + buckets[i]);
  barrier(CLK_LOCAL_MEM_FENCE);
  FOR_GROUP(bucket, bucket_count) if (places[bucket]) places[bucket] = atomic_add(cursors + bucket, places[bucket]);
  barrier(CLK_LOCAL_MEM_FENCE);
#pragma unroll
  for (int i = 0; i < ROWS_PER_THREAD; i++) {
    if (buckets[i] < 0) continue;
    int place = places[buckets[i]] + ranks[i], row = first_row + i * ITEMS;
    listed_rows[place] = row;
    listed_gradients[place] = gradients[GROUP_Y * rows + row];
  }
}
