// Finishes a tree by summing each leaf's totals and updating the scores. In both kernels blockIdx.y is the tree.

#include "records.cuh"
#include "word_sums.cuh"

// A 64-bit add in shared memory is a compare-and-swap loop. Two native 32-bit adds are much faster.
__device__ __forceinline__ void shared_add(u32* low, u32* high, i64 value) {
  u32 before = atomicAdd(low, (u32)value);
  atomicAdd(high, (u32)(value >> 32) + (before + (u32)value < before));
}

// With `in_shared`, a block collects its totals in five shared words for each leaf before adding them to `totals`.
extern "C" __global__ void sum_leaves(const int* __restrict__ nodes, const float2* __restrict__ gradients, int rows,
                                      const int* __restrict__ node_leaves, int node_count,
                                      const float2* __restrict__ scales, int leaves, int in_shared, i64* totals,
                                      i64* gradient_sums) {
  extern __shared__ u32 words[];
  u32 *gradient_low = words, *gradient_high = words + leaves;
  u32 *hessian_low = words + 2 * leaves, *hessian_high = words + 3 * leaves, *counts = words + 4 * leaves;
  if (in_shared) FOR_BLOCK(i, 5 * leaves) words[i] = 0;
  __syncthreads();
  nodes += (i64)blockIdx.y * rows;
  gradients += (i64)blockIdx.y * rows;
  node_leaves += (i64)blockIdx.y * node_count;
  totals += (i64)blockIdx.y * leaves * 3;
  float2 scale = scales[blockIdx.y];
  i64 spent = 0;
  FOR_GRID(row, rows) {
    int word = nodes[row];
    float2 value = gradients[row];
    spent += words_of(value);
    if (!in_bag(word)) continue;
    int leaf = node_leaves[node_of(word)];
    i64 gradient = to_fixed_point(value.x, scale.x), hessian = to_fixed_point(value.y, scale.y);
    if (in_shared) {
      shared_add(gradient_low + leaf, gradient_high + leaf, gradient);
      shared_add(hessian_low + leaf, hessian_high + leaf, hessian);
      atomicAdd(counts + leaf, 1);
    } else {
      atomic_add(totals + 3 * leaf, gradient);
      atomic_add(totals + 3 * leaf + 1, hessian);
      atomic_add(totals + 3 * leaf + 2, 1);
    }
  }
  if (gradient_sums) add_to_word_sum(gradient_sums + blockIdx.y, -spent);
  if (!in_shared) return;
  __syncthreads();
  FOR_BLOCK(leaf, leaves) {
    atomic_add(totals + 3 * leaf, (i64)((u64)gradient_high[leaf] << 32 | gradient_low[leaf]));
    atomic_add(totals + 3 * leaf + 1, (i64)((u64)hessian_high[leaf] << 32 | hessian_low[leaf]));
    atomic_add(totals + 3 * leaf + 2, counts[leaf]);
  }
}

extern "C" __global__ void add_leaf_values(const int* __restrict__ nodes, int rows,
                                           const double* __restrict__ node_values, int node_count,
                                           double* __restrict__ scores, i64* node_sums, i64* score_sums) {
  nodes += (i64)blockIdx.y * rows;
  scores += (i64)blockIdx.y * rows;
  node_values += (i64)blockIdx.y * node_count;
  i64 spent = 0, change = 0;
#pragma unroll 4
  FOR_GRID(row, rows) {
    int word = nodes[row];
    double before = scores[row], after = before + node_values[node_of(word)];
    scores[row] = after;
    spent += (u32)word;
    change += words_of(after) - words_of(before);
  }
  add_to_word_sum(node_sums + blockIdx.y, -spent);
  add_to_word_sum(score_sums + blockIdx.y, change);
}
