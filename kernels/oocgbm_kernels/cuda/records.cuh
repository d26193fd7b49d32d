// The tables that steer the kernels. records.py declares the same layouts and explains the fields.

typedef long long i64;
typedef unsigned long long u64;
typedef unsigned int u32;
typedef unsigned char u8;

const int WARP = 32;
const u32 WHOLE_WARP = 0xffffffffu;
const int GROUP_BYTES = 32, GROUP_WORDS = 8;
const int ENTRY_ROW_BITS = 16;
const u32 ENTRY_ROW_MASK = (1u << ENTRY_ROW_BITS) - 1;
const int NO_FEATURE = -1;
const int HAS_NAN_BIN = 1;
const int FIRST_BIN_IS_COMMONEST = 2;
const int IS_CATEGORICAL = 4;
const int INCREASING = 8, DECREASING = 16;
const int ZERO_IS_MISSING = 32, ZERO_BIN_SHIFT = 8;
const u32 DROPPED_HESSIAN = 0x80000000u;
const i64 LAST_ORDERED_ROW = (1ll << 33) - 1;

enum SplitKind { BY_THRESHOLD, ONE_CATEGORY, LOWEST_CATEGORIES, HIGHEST_CATEGORIES, WRONG_SUMS };

struct __align__(16) Cell {
  i64 gradient, hessian;
};

struct Group {
  i64 first_cell;
  int cells;
  short width, byte_values;
};

struct FeatureLane {
  int feature, first_cell, num_bins, flags, omitted_bin;
  float gain_factor;
};

struct __align__(16) Route {
  int left_child, strip, width, bit_offset, bits, threshold, flipped_bin, left_set;
};

struct Move {
  int source_strip, source_width, source_bit, bits, target_strip, target_width, target_bit;
};

struct Column {
  i64 location;
  int entries, first;
  unsigned short stride, fill, omitted_bin;
  u8 bits, target_bit;
};

struct SparseChunk {
  i64 location;
  int entries, first_feature, first_row, bin_bits;
};

struct Bucket {
  int slot;
  float gradient_scale, hessian_scale;
  int largest;
};

struct NodeSearch {
  i64 parent_rows, gradient, hessian;
  double output, gradient_unit, hessian_unit;
  int slot, sibling_slot, bucket, parent_mask, mask, is_root, gain_line, allowed_mask;
  double lower, upper, monotone_factor;
  u64 feature_key, feature_limit, threshold_key;
};

struct KeyRange {
  i64 low, high, shift;
};

struct KeyBucket {
  i64 weight, lowest, highest, first;
};

struct Split {
  double gain;
  i64 left_gradient, left_hessian, left_rows, gradient, hessian, rows;
  int feature, threshold, missing_left, kind;
};

// Returns how many cells apart a feature's bins lie in a histogram.
__device__ __forceinline__ int step_of(const FeatureLane& lane) { return lane.omitted_bin < 0 ? GROUP_BYTES : 1; }

// A row's place in a tree is one word: twice its node, plus 1 if it is out of the bag.
__device__ __forceinline__ int node_of(int word) { return word >> 1; }
__device__ __forceinline__ bool in_bag(int word) { return (word & 1) == 0; }

// Returns a row's, or a feature's, random 64 bits under `key`: SplitMix64 of the state `key + row * gamma`.
__device__ __forceinline__ u64 hash_row(u64 key, u64 row) {
  u64 z = key + row * 0x9e3779b97f4a7c15ull;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9ull;
  z = (z ^ z >> 27) * 0x94d049bb133111ebull;
  return z ^ z >> 31;
}

// Rounds to float, with tiny values as 0. GPUs flush subnormal floats to zero and CPUs do not, so both do this.
__device__ __forceinline__ float to_float(double value) { return fabs(value) < 1e-37 ? 0.0f : (float)value; }

// The scale is a power of two, so the product is exact and the only rounding is to the integer.
__device__ __forceinline__ i64 to_fixed_point(float value, float scale) { return __float2ll_rn(value * scale); }

__device__ __forceinline__ void atomic_add(i64* target, i64 value) {
  if (value != 0) atomicAdd((u64*)target, (u64)value);
}

// Returns the sum of the warp's values to every lane.
__device__ __forceinline__ i64 warp_sum(i64 value) {
  for (int distance = WARP / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(WHOLE_WARP, value, distance);
  return value;
}

// Adds the sum of the block's values to `target`. Every thread must call this. It beats an atomic for each warp.
__device__ __forceinline__ void add_block_sum(i64* target, i64 value) {
  __shared__ i64 by_warp[WARP];
  value = warp_sum(value);
  __syncthreads();
  if (threadIdx.x % WARP == 0) by_warp[threadIdx.x / WARP] = value;
  __syncthreads();
  if (threadIdx.x >= WARP) return;
  value = warp_sum(threadIdx.x < blockDim.x / WARP ? by_warp[threadIdx.x] : 0);
  if (threadIdx.x == 0) atomic_add(target, value);
}

// Runs the body for each index below `count` that falls to this thread of a one-dimensional grid.
#define FOR_GRID(index, count) \
  for (int index = blockIdx.x * blockDim.x + threadIdx.x; index < (count); index += gridDim.x * blockDim.x)

#define FOR_BLOCK(index, count) for (int index = threadIdx.x; index < (count); index += blockDim.x)
