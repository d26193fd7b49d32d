// Counts values into buckets, from which the host finds a quantile without sorting, and samples the rows of a round.
// The twin is cpu/selection.py.

#include "portable_math.cuh"
#include "records.cuh"

// Returns an integer that sorts as the value does. Adding 0 turns -0 into 0.
__device__ __forceinline__ i64 key_of(double value) {
  i64 bits = __double_as_longlong(value + 0.0);
  return bits < 0 ? bits ^ 0x7fffffffffffffffll : bits;
}

// Most rows set no new minimum, which a plain read shows more cheaply than an atomic.
__device__ __forceinline__ void lower_to(i64* target, i64 value) {
  if (value < *(volatile i64*)target) atomicMin(target, value);
}

__device__ __forceinline__ void raise_to(i64* target, i64 value) {
  if (value > *(volatile i64*)target) atomicMax(target, value);
}

// Returns the bucket for `key`, after widening its `lowest` and `highest` to that key. Outside `range` it returns null.
__device__ __forceinline__ KeyBucket* bucket_for(i64 key, const KeyRange& range, KeyBucket* buckets) {
  if (key < range.low || key > range.high) return nullptr;
  KeyBucket* bucket = buckets + (((u64)key - (u64)range.low) >> range.shift);
  lower_to(&bucket->lowest, key);
  raise_to(&bucket->highest, key);
  return bucket;
}

// Blocks count into different copies of the table, so that their atomics do not all meet at a few addresses.
extern "C" __global__ void count_residuals(const int* __restrict__ nodes, int rows, const int* __restrict__ node_leaves,
                                           const double* __restrict__ scores, int score_step,
                                           const double* __restrict__ labels, const double* __restrict__ weights,
                                           i64 first_row, const i64* __restrict__ row_numbers, int is_relative,
                                           double scale, int takes_root, const KeyRange* __restrict__ ranges,
                                           KeyBucket* table, int copies, int leaves, int buckets) {
  table += (i64)(blockIdx.x % copies) * leaves * buckets;
  FOR_GRID(row, rows) {
    int word = nodes[row];
    if (!in_bag(word)) continue;
    int leaf = node_leaves[node_of(word)];
    double label = takes_root ? signed_root(labels[row]) : labels[row];
    KeyBucket* bucket = bucket_for(key_of(label - scores[row * score_step]), ranges[leaf], table + (i64)leaf * buckets);
    if (!bucket) continue;
    double row_weight = weights ? weights[row] : 1.0;
    float weight = to_float(is_relative ? row_weight / fmax(fabs(label), 1.0) : row_weight);
    atomic_add(&bucket->weight, __double2ll_rn((double)weight * scale));
    i64 number = min(row_numbers ? row_numbers[row] : first_row + row, LAST_ORDERED_ROW);
    lower_to(&bucket->first, (number - (LAST_ORDERED_ROW + 1) / 2) * (1ll << 31) + __float_as_int(weight));
  }
}

// Returns a row's |gradient * hessian|, summed over its classes. GOSS keeps the rows where this is largest.
__device__ __forceinline__ double gradient_size(const float2* gradients, int classes, int rows, int row) {
  double size = 0.0;
  for (i64 k = 0; k < classes; k++) {
    float2 value = gradients[k * rows + row];
    size += fabs((double)value.x * (double)value.y);
  }
  return size;
}

extern "C" __global__ void count_sizes(const float2* __restrict__ gradients, int classes, int rows,
                                       const u8* __restrict__ selected, const KeyRange* __restrict__ range,
                                       KeyBucket* table, int copies, int buckets) {
  table += (i64)(blockIdx.x % copies) * buckets;
  FOR_GRID(row, rows) {
    if (selected && !selected[row]) continue;
    KeyBucket* bucket = bucket_for(key_of(gradient_size(gradients, classes, rows, row)), *range, table);
    if (bucket) atomic_add(&bucket->weight, 1);
  }
}

extern "C" __global__ void thin_rows(float2* gradients, int classes, int rows, const double* __restrict__ labels,
                                     i64 first_row, const i64* __restrict__ row_numbers, u64 key,
                                     u64 negative_threshold, u64 positive_threshold, double kept_size, double boost) {
  FOR_GRID(row, rows) {
    if (gradient_size(gradients, classes, rows, row) >= kept_size) continue;
    u64 draw = hash_row(key, row_numbers ? row_numbers[row] : first_row + row) >> 32;
    bool is_drawn = draw < (labels[row] > 0.0 ? positive_threshold : negative_threshold);
    for (i64 k = 0; k < classes; k++) {
      float2& value = gradients[k * rows + row];
      value = is_drawn ? make_float2(to_float(value.x * boost), to_float(value.y * boost))
                       : make_float2(0.0f, __uint_as_float(DROPPED_HESSIAN));
    }
  }
}

// A thread finds the query of its row by bisection. The launch takes `count` rows, from index `first` of `gradients`.
extern "C" __global__ void thin_queries(float2* gradients, int classes, int rows, i64 first_row, int first, int count,
                                        const i64* __restrict__ starts, int queries, u64 key, u64 threshold) {
  FOR_GRID(index, count) {
    int row = first + index, low = 0, high = queries;
    while (high - low > 1) {
      int middle = (low + high) / 2;
      (starts[middle] <= first_row + row ? low : high) = middle;
    }
    if (hash_row(key, starts[low]) >> 32 < threshold) continue;
    for (i64 k = 0; k < classes; k++) gradients[k * rows + row] = make_float2(0.0f, __uint_as_float(DROPPED_HESSIAN));
  }
}
