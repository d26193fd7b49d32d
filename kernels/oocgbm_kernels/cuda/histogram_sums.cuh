// What the two kernels that sum histograms in shared memory have in common.

// The shared sums are unsigned and start in the middle of their range, so that either sign has room.
const u32 BIAS = 1u << 31;

extern __shared__ u32 sums[];

// Adds to the bin of each feature of one column. `packed` is the column's byte, or two for a 16-bit feature.
__device__ __forceinline__ void add_to_features(Cell* column_cells, int bits, u32 packed, i64 gradient, i64 hessian) {
  if (bits == 0) return;
#pragma unroll 1
  for (int shift = 0, line = 0; shift < 8; shift += bits, line += 1 << bits) {
    Cell* cell = column_cells + (line + (packed >> shift & ((1 << bits) - 1))) * GROUP_BYTES;
    atomic_add(&cell->gradient, gradient);
    atomic_add(&cell->hessian, hessian);
  }
}

// A block's even share of the whole row list, by blockIdx.y. It may hold rows of several buckets.
struct ListShare {
  int start, end, first_bucket = 0;

  __device__ ListShare(const int* __restrict__ bucket_starts, int bucket_count) {
    i64 listed = bucket_starts[bucket_count];
    start = listed * blockIdx.y / gridDim.y, end = listed * (blockIdx.y + 1) / gridDim.y;
    for (int step = 1 << (31 - __clz(bucket_count)); step > 0; step /= 2)
      if (first_bucket + step < bucket_count && bucket_starts[first_bucket + step] <= start) first_bucket += step;
  }
};
