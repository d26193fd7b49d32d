// Sends rows down the trees, and lists the rows of the nodes that need a histogram. blockIdx.y is always the tree.

#include "records.cuh"
#include "word_sums.cuh"

extern "C" __global__ void start_trees(int* __restrict__ nodes, int rows, i64 first_row,
                                       const i64* __restrict__ row_numbers, const u8* __restrict__ selected,
                                       u64 bag_key, u64 bag_threshold, const float2* __restrict__ gradients,
                                       const float2* __restrict__ scales, Cell* totals, i64* node_sums) {
  nodes += (i64)blockIdx.y * rows;
  gradients += (i64)blockIdx.y * rows;
  float2 scale = scales[blockIdx.y];
  Cell sum = {0, 0};
  int written = 0;
#pragma unroll 4
  FOR_GRID(row, rows) {
    float2 value = gradients[row];
    u64 draw = hash_row(bag_key, row_numbers ? row_numbers[row] : first_row + row) >> 32;
    bool out_of_bag =
        draw >= bag_threshold || (selected && !selected[row]) || __float_as_uint(value.y) == DROPPED_HESSIAN;
    nodes[row] = out_of_bag;
    written += out_of_bag;
    sum.gradient += out_of_bag ? 0 : to_fixed_point(value.x, scale.x);
    sum.hessian += out_of_bag ? 0 : to_fixed_point(value.y, scale.y);
  }
  add_block_sum(&totals[blockIdx.y].gradient, sum.gradient);
  add_block_sum(&totals[blockIdx.y].hessian, sum.hessian);
  add_to_word_sum(node_sums + blockIdx.y, written);
}

// Returns whether `bin` is in `set`, which holds its size and then its members in ascending order.
__device__ __forceinline__ bool contains(const int* __restrict__ set, int bin) {
  int low = 1, high = set[0];
  while (low < high) {
    int middle = (low + high) / 2;
    if (set[middle] < bin)
      low = middle + 1;
    else
      high = middle;
  }
  return set[low] == bin;
}

// Follows the routes from `node`, and returns the last node that the row reaches.
__device__ __forceinline__ int descend(const i64* __restrict__ strips, const Route* __restrict__ routes,
                                       const int* __restrict__ sets, int row, int node) {
  while (routes[node].left_child != 0) {
    Route route = routes[node];
    // No feature crosses an aligned 4-byte word.
    const u32* bytes = (const u32*)(strips[route.strip] + (i64)row * route.width);
    int bin = __ldg(bytes + (route.bit_offset >> 5)) >> (route.bit_offset & 31) & ((1 << route.bits) - 1);
    bool left = route.left_set ? contains(sets + route.left_set, bin)
                               : (bin <= route.threshold) != (bin == route.flipped_bin);
    node = route.left_child + !left;
  }
  return node;
}

extern "C" __global__ void route_rows(const i64* __restrict__ strips, const Route* __restrict__ routes,
                                      const int* __restrict__ sets, int node_count, int* __restrict__ nodes, int rows,
                                      i64* node_sums) {
  routes += (i64)blockIdx.y * node_count;
  nodes += (i64)blockIdx.y * rows;
  i64 change = 0;
  FOR_GRID(row, rows) {
    int word = nodes[row], node = descend(strips, routes, sets, row, node_of(word));
    if (node != node_of(word)) nodes[row] = 2 * node + (word & 1);
    change += 2 * (node - node_of(word));
  }
  add_to_word_sum(node_sums + blockIdx.y, change);
}

extern "C" __global__ void add_trees(const i64* __restrict__ strips, const Route* __restrict__ routes,
                                     const int* __restrict__ sets, const int* __restrict__ roots, int rounds,
                                     const double* __restrict__ node_values, double* __restrict__ scores,
                                     int line_rows, int first_row, int rows, i64* score_sums) {
  scores += (i64)blockIdx.y * line_rows + first_row;
  i64 change = 0;
  FOR_GRID(row, rows) {
    double score = scores[row];
    change -= words_of(score);
    for (int round = 0; round < rounds; round++)
      score += node_values[descend(strips, routes, sets, row, roots[round * gridDim.y + blockIdx.y])];
    scores[row] = score;
    change += words_of(score);
  }
  add_to_word_sum(score_sums + blockIdx.y, change);
}

// Listing is a counting sort in three launches: count_buckets, place_buckets, scatter_rows. The order within a
// bucket varies from run to run, which does not change integer sums.

const int ROWS_PER_THREAD = 8;

// Loads the buckets of this thread's rows, which lie blockDim.x apart from `first_row` on. An unlisted row gets -1.
__device__ __forceinline__ void load_buckets(const int* nodes, int rows, int first_row, const int* node_buckets,
                                             int (&buckets)[ROWS_PER_THREAD]) {
#pragma unroll
  for (int i = 0; i < ROWS_PER_THREAD; i++) {
    int row = first_row + i * blockDim.x;
    buckets[i] = row < rows ? nodes[row] : 1;
  }
#pragma unroll
  for (int i = 0; i < ROWS_PER_THREAD; i++) buckets[i] = in_bag(buckets[i]) ? node_buckets[node_of(buckets[i])] : -1;
}

extern "C" __global__ void count_buckets(const int* __restrict__ nodes, int rows, const int* __restrict__ node_buckets,
                                         int node_count, int bucket_count, int* totals) {
  extern __shared__ int counts[];
  FOR_BLOCK(bucket, bucket_count) counts[bucket] = 0;
  __syncthreads();
  int block_rows = blockDim.x * ROWS_PER_THREAD;
  for (int first = blockIdx.x * block_rows; first < rows; first += gridDim.x * block_rows) {
    int buckets[ROWS_PER_THREAD];
    load_buckets(nodes + (i64)blockIdx.y * rows, rows, first + threadIdx.x, node_buckets + (i64)blockIdx.y * node_count,
                 buckets);
#pragma unroll
    for (int i = 0; i < ROWS_PER_THREAD; i++)
      if (buckets[i] >= 0) atomicAdd(&counts[buckets[i]], 1);
  }
  __syncthreads();
  FOR_BLOCK(bucket, bucket_count) if (counts[bucket]) atomicAdd(&totals[bucket], counts[bucket]);
}

// One block turns `counts` into each bucket's first place in the list, and leaves zeros there for the next listing.
extern "C" __global__ void place_buckets(int* counts, int bucket_count, int* cursors, int* bucket_starts,
                                         i64* bucket_rows) {
  __shared__ int by_warp[WARP];
  int each = (bucket_count + blockDim.x - 1) / blockDim.x;
  int first = threadIdx.x * each, last = min(first + each, bucket_count), own = 0;
  for (int bucket = first; bucket < last; bucket++) own += counts[bucket];
  int end = own;
  for (int distance = 1; distance < WARP; distance *= 2) {
    int earlier = __shfl_up_sync(WHOLE_WARP, end, distance);
    if (threadIdx.x % WARP >= distance) end += earlier;
  }
  if (threadIdx.x % WARP == WARP - 1) by_warp[threadIdx.x / WARP] = end;
  __syncthreads();
  int placed = end - own;
  for (int warp = 0; warp < threadIdx.x / WARP; warp++) placed += by_warp[warp];
  for (int bucket = first; bucket < last; bucket++) {
    cursors[bucket] = bucket_starts[bucket] = placed;
    bucket_rows[bucket] += counts[bucket];
    placed += counts[bucket];
    counts[bucket] = 0;
  }
  if (threadIdx.x == blockDim.x - 1) bucket_starts[bucket_count] = placed;
}

// A block ranks its rows within each bucket, and then claims one range of each bucket's list for them.
extern "C" __global__ void scatter_rows(const int* __restrict__ nodes, const float2* __restrict__ gradients, int rows,
                                        const int* __restrict__ node_buckets, int node_count, int bucket_count,
                                        int* cursors, int* __restrict__ listed_rows,
                                        float2* __restrict__ listed_gradients) {
  extern __shared__ int places[];
  FOR_BLOCK(bucket, bucket_count) places[bucket] = 0;
  __syncthreads();
  gradients += (i64)blockIdx.y * rows;
  int first_row = blockIdx.x * blockDim.x * ROWS_PER_THREAD + threadIdx.x;
  int buckets[ROWS_PER_THREAD], ranks[ROWS_PER_THREAD];
  float2 values[ROWS_PER_THREAD];
  load_buckets(nodes + (i64)blockIdx.y * rows, rows, first_row, node_buckets + (i64)blockIdx.y * node_count, buckets);
#pragma unroll
  for (int i = 0; i < ROWS_PER_THREAD; i++) {
    if (buckets[i] < 0) continue;
    values[i] = gradients[first_row + i * blockDim.x];
    ranks[i] = atomicAdd(&places[buckets[i]], 1);
  }
  __syncthreads();
  FOR_BLOCK(bucket, bucket_count) if (places[bucket]) places[bucket] = atomicAdd(&cursors[bucket], places[bucket]);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < ROWS_PER_THREAD; i++) {
    if (buckets[i] < 0) continue;
    int place = places[buckets[i]] + ranks[i];
    listed_rows[place] = first_row + i * blockDim.x;
    listed_gradients[place] = values[i];
  }
}
