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
//
// Each share costs a flush, and only the device knows how long the list is. So the grid is made for the longest list,
// and its spare blocks get nothing. There are enough shares to keep them to `most_rows`, and to spread the flushes of
// many small buckets, and then as many more as fill the last wave of `resident_blocks`.
struct ListShare {
  int start, end, first_bucket = 0;

  __device__ ListShare(const int* __restrict__ bucket_starts, int bucket_count, int resident_blocks, int least_rows,
                       int most_rows) {
    int listed = bucket_starts[bucket_count], needed = max(listed / most_rows + 1, bucket_count / 2);
    i64 waves = ((i64)needed * gridDim.x + resident_blocks - 1) / resident_blocks;
    int shares = min(waves * resident_blocks / gridDim.x, (i64)min(listed / least_rows + 1, (int)gridDim.y));
    start = (i64)listed * min((int)blockIdx.y, shares) / shares;
    end = blockIdx.y < shares ? (i64)listed * (blockIdx.y + 1) / shares : 0;
    for (int step = 1 << (31 - __clz(bucket_count)); step > 0 && end > 0; step /= 2)
      if (first_bucket + step < bucket_count && bucket_starts[first_bucket + step] <= start) first_bucket += step;
  }
};
