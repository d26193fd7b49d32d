// Gradient histograms of the groups that hold a 16-bit feature.
//
// A block takes a range of the row list and a few *pairs* of bytes of one group, and sums in shared memory:
//
//     uint32 [gradient, hessian][slots][pairs]
//
// A pair is one 16-bit feature, whose slot is its bin, or two bytes of narrower features, which take slots 0 to 255 and
// 256 to 511. Bins beyond the slots go straight to global memory; the commonest categories have the lowest. As in
// histogram.cu, the thread that wraps a 32-bit sum adds the lost 2^32 to the int64 histogram.

#include "records.cuh"
#include "histogram_sums.cuh"

const int THREADS = 512, ROWS_AT_ONCE = 4;

// Up to this many rows, adding straight to global memory beats clearing and flushing the shared sums.
const int FEW_ROWS = 128;

// One thread's pair of bytes.
struct Pair {
  Cell* cells;  // This points at the first byte's column of the histogram.
  u32 *gradients, *hessians;  // These point at slot 0.
  int bits, second_bits, slots, pairs;

  __device__ void add_to_histogram(int slot, i64 gradient, i64 hessian) const {
    if (bits == 16) add_to_features(cells, 16, slot, gradient, hessian);
    else add_to_features(cells + (slot >> 8), slot >> 8 ? second_bits : bits, slot & 255, gradient, hessian);
  }

  // Returns what a shared sum loses by wrapping when `value` is added to it: mostly 0.
  __device__ static i64 add_and_wrap(u32* sum, int value) {
    u32 before = atomicAdd(sum, (u32)value);
    // A negative value is a large unsigned one, so adding it wraps a sum exactly when it does not carry.
    return (before + (u32)value < before) == (value < 0) ? 0 : value < 0 ? -(1ll << 32) : 1ll << 32;
  }

  __device__ void add(int slot, float gradient, float hessian) const {
    if (slot >= slots || fmaxf(fabsf(gradient), fabsf(hessian)) >= 2147483648.0f)
      return add_to_histogram(slot, __float2ll_rn(gradient), __float2ll_rn(hessian));
    i64 lost_gradient = add_and_wrap(gradients + slot * pairs, __float2int_rn(gradient));
    i64 lost_hessian = add_and_wrap(hessians + slot * pairs, __float2int_rn(hessian));
    if (lost_gradient | lost_hessian) add_to_histogram(slot, lost_gradient, lost_hessian);
  }
};

// `pairs` is a power of two, and `slots` is at least 512. blockIdx.x is the strip and the run of pairs within it.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
    build_wide_histograms(const i64* __restrict__ strips, const int* __restrict__ strip_groups,
                          const Group* __restrict__ groups, const u8* __restrict__ column_bits,
                          const int* __restrict__ rows, const float2* __restrict__ gradients,
                          const int* __restrict__ bucket_starts, const Bucket* __restrict__ buckets, int bucket_count,
                          Cell* histograms, i64 slot_cells, i64 panel_first_cell, int resident_blocks, int least_rows,
                          int most_rows, int pairs, int slots) {
  int parts = GROUP_BYTES / 2 / pairs, strip = blockIdx.x / parts, first_column = blockIdx.x % parts * 2 * pairs;
  Group group = groups[strip_groups[strip]];
  if (group.byte_values != 0 || first_column >= group.width) return;
  int own = threadIdx.x % pairs, place = threadIdx.x / pairs, step = THREADS / pairs, column = first_column + 2 * own;
  const u8* bits = column_bits + (i64)strip_groups[strip] * GROUP_BYTES + column;
  const u8* bytes = (const u8*)strips[strip] + column;
  bool has_pair = column < group.width;

  ListShare share(bucket_starts, bucket_count, resident_blocks, least_rows, most_rows);
  for (int index = share.first_bucket; index < bucket_count && bucket_starts[index] < share.end; index++) {
    int first = max(bucket_starts[index], share.start), last = min(bucket_starts[index + 1], share.end);
    Bucket bucket = buckets[index];
    Cell* cells = histograms + bucket.slot * slot_cells + (group.first_cell - panel_first_cell) + column;
    int used_slots = last - first > FEW_ROWS ? slots : 0;
    Pair pair = {cells, sums + own, sums + slots * pairs + own, bits[0], bits[1], used_slots, pairs};
    FOR_BLOCK(i, 2 * pair.slots * pairs) sums[i] = BIAS;
    __syncthreads();
    for (int entry = first + place; has_pair && entry < last; entry += ROWS_AT_ONCE * step) {
      // All the loads come before any sum, so that they wait for memory together.
      u32 packed[ROWS_AT_ONCE];
      float2 values[ROWS_AT_ONCE];
#pragma unroll
      for (int i = 0; i < ROWS_AT_ONCE; i++) {
        int listed = min(entry + i * step, last - 1);
        packed[i] = *(const unsigned short*)(bytes + (i64)rows[listed] * group.width);
        values[i] = gradients[listed];
      }
#pragma unroll
      for (int i = 0; i < ROWS_AT_ONCE; i++) {
        if (entry + i * step >= last) break;
        float gradient = values[i].x * bucket.gradient_scale, hessian = values[i].y * bucket.hessian_scale;
        pair.add(pair.bits == 16 ? packed[i] : packed[i] & 255, gradient, hessian);
        if (pair.second_bits) pair.add(256 + (packed[i] >> 8), gradient, hessian);
      }
    }
    __syncthreads();
    for (int slot = place; slot < pair.slots; slot += step) {
      i64 gradient = (i64)pair.gradients[slot * pairs] - BIAS, hessian = (i64)pair.hessians[slot * pairs] - BIAS;
      if (gradient | hessian) pair.add_to_histogram(slot, gradient, hessian);
    }
    __syncthreads();
  }
}
