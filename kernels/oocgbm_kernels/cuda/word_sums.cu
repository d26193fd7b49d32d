// Computes the word sums of lines that no other kernel passes over. A block takes every gridDim.y-th line.

#include "records.cuh"
#include "word_sums.cuh"

template <typename Item>
__device__ __forceinline__ i64 sum_of_thread(const Item* __restrict__ items, int count) {
  i64 sum = 0;
#pragma unroll 8
  FOR_GRID(index, count) sum += items[index];
  return sum;
}

// Adds `sign` times each line's sum to its total, less its entry in `expected` if that is not null.
extern "C" __global__ void add_word_sums(const u8* __restrict__ values, int lines, int items, int item_bytes, int sign,
                                         const i64* expected, i64* totals) {
  for (i64 line = blockIdx.y; line < lines; line += gridDim.y) {
    const u8* first = values + line * items * item_bytes;
    i64 sum = sign * (item_bytes == 1 ? sum_of_thread(first, items) : sum_of_thread((const u32*)first, items));
    if (expected && blockIdx.x == 0 && threadIdx.x == 0) sum -= expected[line];
    add_block_sum(totals + line, sum);
  }
}
