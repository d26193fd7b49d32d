// Gradient histograms of packed bins. Groups with a 16-bit feature are left to wide_histogram.cu.
//
// A block takes a range of the row list, and a *part* of one group: COLUMNS bytes of each row, called its columns. It
// treats each byte as one 256-bin feature, whatever is packed in it, and sums in shared memory:
//
//     uint32 [256 byte values][gradient, hessian][COLUMNS]
//
// The lanes of a warp visit their rows' bytes in different orders, so that at every step they are on different
// columns, and so on different banks, whatever the data. The 32-bit sums may wrap; the thread that wraps one adds
// the lost 2^32 to the int64 histogram. At the end of a node the block separates the features of each byte.
//
// Quantised values are so small that a gradient and a hessian share one word, as 16 bits each, and need one atomic
// with no carry. The block then takes its rows in *turns*, after each of which it moves any large sums out.

#include "records.cuh"
#include "histogram_sums.cuh"

// The launcher defines COLUMNS as 32, which needs 64 KB of shared memory, or as 16 for cards with 48 KB (GTX 10).
const int THREADS = 512;
const int LINE = 2 * COLUMNS;

// Up to this many rows, adding straight to global memory beats clearing and flushing the shared sums.
const int FEW_ROWS = 16;

// A turn adds at most this to a 16-bit sum, and starts with at most as much. Turns of few rows would not pay.
const int TURN_SUM = (1 << 14) - 1, MOST_PAIRED_VALUE = 16;

// Describes the columns of a group that one block works on.
struct GroupPart {
  const u8* bytes;  // This points into row 0.
  const u8* column_bits;
  int row_bytes, columns;
};

// Adds one row's column straight to global memory. This slow path takes tiny nodes and huge gradients.
__device__ __forceinline__ void add_directly(const GroupPart& part, int row, int column, float2 value,
                                             const Bucket& bucket, Cell* cells) {
  add_to_features(cells + column, part.column_bits[column], part.bytes[(i64)row * part.row_bytes + column],
                  to_fixed_point(value.x, bucket.gradient_scale), to_fixed_point(value.y, bucket.hessian_scale));
}

// Adds `value` to a shared sum, and shifts the carry of that addition into `carries`.
__device__ __forceinline__ void add_with_carry(char* sum, int value, u32& carries) {
  u32 before = atomicAdd((u32*)sum, value);
  asm("{ .reg .u32 after; add.cc.u32 after, %1, %2; addc.u32 %0, %0, %0; }" : "+r"(carries) : "r"(before), "r"(value));
}

// Returns the offset into `sums` for one `byte` of `bins`. The same byte of `offsets` is its offset within a line. One
// permute joins the two, and zeroes the upper half by repeating the sign of an offset, which is below 128.
__device__ __forceinline__ u32 cell_offset(u32 bins, u32 offsets, int byte) {
  u32 joined;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(joined) : "r"(bins), "r"(offsets), "r"(0xcc04 + 0x1111 * byte));
  return joined / (32 / COLUMNS);
}

template <int WORDS>
struct RowWords {
  u32 words[WORDS];
};

__device__ __forceinline__ void load(RowWords<1>& loaded, const u8* bytes) { loaded = {__ldg((const u32*)bytes)}; }

__device__ __forceinline__ void load(RowWords<4>& loaded, const u8* bytes) {
  uint4 words = __ldg((const uint4*)bytes);
  loaded = {words.x, words.y, words.z, words.w};
}

// Picks a byte without indexing `words` at run time, which would move them from registers to local memory.
__device__ __forceinline__ u32 byte_of(const RowWords<1>& loaded, int byte) {
  return loaded.words[0] >> 8 * byte & 255;
}

__device__ __forceinline__ u32 byte_of(const RowWords<4>& loaded, int byte) {
  u32 low = __byte_perm(loaded.words[0], loaded.words[1], byte);
  u32 high = __byte_perm(loaded.words[2], loaded.words[3], byte);
  return (byte < 8 ? low : high) & 255;
}

__device__ __forceinline__ void swap_if(bool condition, u32& a, u32& b) {
  u32 old_a = a;
  a = condition ? b : a;
  b = condition ? old_a : b;
}

// Adds the listed rows [first, last) to the shared sums. A thread takes WORDS words of a row. `period` is the
// part's columns, rounded up to a power of two. If that is below COLUMNS, the part is summed in several copies, side by
// side, so that the lanes stay on different banks.
template <int WORDS, bool PAIRED>
__device__ __forceinline__ void accumulate(const GroupPart& part, int period, const int* __restrict__ rows,
                                           const float2* __restrict__ gradients, int first, int last,
                                           const Bucket& bucket, Cell* cells) {
  const int BYTES = 4 * WORDS;
  int threads_per_row = period / BYTES, stride = THREADS / threads_per_row;
  int place = threadIdx.x / threads_per_row, first_column = threadIdx.x % threads_per_row * BYTES;
  if (first_column >= part.columns) return;
  // At step j the thread is on byte j ^ order of its words.
  int order = place % BYTES;
  int shared_column = place / BYTES * period % COLUMNS + first_column + order;
  u32 byte_order = 0x3210u ^ (order & 3) * 0x1111u;
  const u32 OFFSET_UNIT = 128 / COLUMNS;
  u32 offsets = (shared_column * 0x01010101u ^ 0x03020100u) * OFFSET_UNIT;
  // With 16 columns, half of the warp starts on the hessians, which lie on the other 16 banks.
  bool hessian_first = COLUMNS == 16 && (threadIdx.x & 16);
  char* first_sums = (char*)(sums + (hessian_first ? COLUMNS : 0));
  char* second_sums = (char*)(sums + (hessian_first ? 0 : COLUMNS));

  const u8* bytes = part.bytes + first_column;
  i64 row_bytes = WORDS == 4 ? GROUP_BYTES : part.row_bytes;
  int entry = first + place;
  if (entry >= last) return;
  // Loads run ahead of the sums: the bytes by one turn of the loop, and the row number by two.
  RowWords<WORDS> next_loaded;
  load(next_loaded, bytes + rows[entry] * row_bytes);
  float2 next_value = gradients[entry];
  int next_row = rows[min(entry + stride, last - 1)];
  for (; entry < last; entry += stride) {
    RowWords<WORDS> loaded = next_loaded;
    float2 value = next_value;
    load(next_loaded, bytes + next_row * row_bytes);
    next_value = gradients[min(entry + stride, last - 1)];
    next_row = rows[min(entry + 2 * stride, last - 1)];

    float gradient = value.x * bucket.gradient_scale, hessian = value.y * bucket.hessian_scale;
    if (!PAIRED && fmaxf(fabsf(gradient), fabsf(hessian)) >= 2147483648.0f) {
#pragma unroll 1
      for (int j = 0; j < BYTES; j++) add_directly(part, rows[entry], first_column + j, value, bucket, cells);
      continue;
    }
    int one = __float2int_rn(hessian_first ? hessian : gradient);
    int other = __float2int_rn(hessian_first ? gradient : hessian);
    int pair = __float2int_rn(gradient) * 65536 + __float2int_rn(hessian);
    if constexpr (WORDS == 4) {
      swap_if(order & 4, loaded.words[0], loaded.words[1]);
      swap_if(order & 4, loaded.words[2], loaded.words[3]);
      swap_if(order & 8, loaded.words[0], loaded.words[2]);
      swap_if(order & 8, loaded.words[1], loaded.words[3]);
    }
    u32 carries = 0;
#pragma unroll
    for (int word = 0; word < WORDS; word++) {
      u32 bins = __byte_perm(loaded.words[word], 0, byte_order);
#pragma unroll
      for (int byte = 0; byte < 4; byte++) {
        u32 offset = cell_offset(bins, offsets ^ word * 0x04040404u * OFFSET_UNIT, byte);
        if constexpr (PAIRED) {
          atomicAdd((u32*)(first_sums + offset), pair);
        } else {
          add_with_carry(first_sums + offset, one, carries);
          add_with_carry(second_sums + offset, other, carries);
        }
      }
    }
    if (PAIRED) continue;

    // A negative value is a large unsigned one, so adding it wraps a sum exactly when it does not carry.
    u32 wraps = carries ^ ((one >> 31 & 0xaaaaaaaau) | (other >> 31 & 0x55555555u)) >> (32 - 2 * BYTES);
    while (wraps) {
      int bit = 31 - __clz(wraps), step = BYTES - 1 - bit / 2;
      wraps ^= 1u << bit;
      int column = first_column + (step ^ order);
      i64 lost = (bit & 1 ? one : other) < 0 ? -(1ll << 32) : 1ll << 32;
      bool is_gradient = (bit & 1) != hessian_first;
      add_to_features(cells + column, part.column_bits[column], byte_of(loaded, step ^ (order & 3)),
                      is_gradient ? lost : 0, is_gradient ? 0 : lost);
    }
  }
}

__device__ __forceinline__ bool is_paired(const Bucket& bucket) {
  return bucket.largest > 0 && bucket.largest <= MOST_PAIRED_VALUE;
}

__device__ __forceinline__ Cell unpaired(u32 word) {
  int pair = word - BIAS, hessian = (short)pair;
  return {(pair - hessian) >> 16, hessian};
}

// Moves to the histogram those paired sums that another turn could overflow. With 32 columns, half a line is in use.
__device__ __forceinline__ void move_large_sums(const GroupPart& part, int period, int byte_values, Cell* cells) {
  int place = threadIdx.x % WARP, column = place % COLUMNS % period;
  for (int byte = threadIdx.x / WARP; byte < byte_values; byte += THREADS / WARP) {
    Cell sum = unpaired(sums[byte * LINE + place]);
    if (max(abs((int)sum.gradient), abs((int)sum.hessian)) <= TURN_SUM) continue;
    add_to_features(cells + column, part.column_bits[column], byte, sum.gradient, sum.hessian);
    sums[byte * LINE + place] = BIAS;
  }
}

// Adds the shared sums to the histogram. A feature's bin gets the sums of all the byte values that hold that bin.
// Two neighbouring threads take the halves of one cell, so that a warp's atomics fill whole sectors.
template <bool PAIRED>
__device__ __forceinline__ void flush(const GroupPart& part, int period, int byte_values, Cell* cells) {
  int place = threadIdx.x / 2, is_hessian = threadIdx.x % 2;
  int column = place % period, bits = column < part.columns ? part.column_bits[column] : 0;
  if (bits == 0) return;
  auto half_of = [&](u32 pair) { return is_hessian ? unpaired(pair).hessian : unpaired(pair).gradient; };
  int lines = bits == 8 ? byte_values : 8 / bits << bits;
  for (int line = place / period; line < lines; line += THREADS / 2 / period) {
    int shift = (line >> bits) * bits, bin = line & ((1 << bits) - 1), below = (1 << shift) - 1;
    i64 sum = 0;
    for (int others = 0; others < 256 >> bits; others++) {
      int byte = (others & ~below) << bits | bin << shift | (others & below);
      for (int copy = 0; copy < COLUMNS; copy += period) {
        // Neighbouring lines start on different copies, and so on different banks.
        const u32* words = sums + byte * LINE + (place + copy) % COLUMNS;
        if (!PAIRED) sum += (i64)words[is_hessian * COLUMNS] - BIAS;
        else sum += half_of(words[0]) + (COLUMNS == 16 ? half_of(words[COLUMNS]) : 0);
      }
    }
    atomic_add((i64*)&cells[line * GROUP_BYTES + column] + is_hessian, sum);
  }
}

// Adds the listed rows [first, last) to the histogram, through the shared sums.
template <bool PAIRED>
__device__ __forceinline__ void add_rows(const GroupPart& part, int byte_values, const int* __restrict__ rows,
                                         const float2* __restrict__ gradients, int first, int last,
                                         const Bucket& bucket, Cell* cells) {
  int period = 4, turn_rows = PAIRED ? TURN_SUM / bucket.largest : 0;
  while (period < part.columns) period *= 2;
  FOR_BLOCK(i, byte_values * LINE / 4) ((uint4*)sums)[i] = make_uint4(BIAS, BIAS, BIAS, BIAS);
  for (int start = first, end; start < last; start = end) {
    // The first turn starts from 0, and so may be twice as long.
    end = PAIRED ? min(start + turn_rows * (start == first ? 2 : 1), last) : last;
    __syncthreads();
    if (part.row_bytes == GROUP_BYTES)
      accumulate<4, PAIRED>(part, COLUMNS, rows, gradients, start, end, bucket, cells);
    else
      accumulate<1, PAIRED>(part, period, rows, gradients, start, end, bucket, cells);
    __syncthreads();
    if (PAIRED && end < last) move_large_sums(part, period, byte_values, cells);
  }
  flush<PAIRED>(part, period, byte_values, cells);
  __syncthreads();
}

// blockIdx.x is the part, so that the blocks that share a range of the list run together and find it in L2.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
    build_histograms(const i64* __restrict__ strips, const int* __restrict__ strip_groups,
                     const Group* __restrict__ groups, const u8* __restrict__ column_bits,
                     const int* __restrict__ rows, const float2* __restrict__ gradients,
                     const int* __restrict__ bucket_starts, const Bucket* __restrict__ buckets, int bucket_count,
                     Cell* histograms, i64 slot_cells, i64 panel_first_cell, int resident_blocks, int least_rows,
                     int most_rows) {
  const int PARTS = GROUP_BYTES / COLUMNS;
  int strip = blockIdx.x / PARTS, first_column = blockIdx.x % PARTS * COLUMNS;
  int group_index = strip_groups[strip];
  Group group = groups[group_index];
  GroupPart part = {(const u8*)strips[strip] + first_column,
                    column_bits + (i64)group_index * GROUP_BYTES + first_column, group.width,
                    min(group.width - first_column, COLUMNS)};
  if (part.columns <= 0 || group.byte_values == 0) return;

  // Paired sums never wrap, which allows longer shares.
  ListShare share(bucket_starts, bucket_count, resident_blocks, least_rows, most_rows * (is_paired(buckets[0]) ? 4 : 1));
  for (int index = share.first_bucket; index < bucket_count && bucket_starts[index] < share.end; index++) {
    int first = max(bucket_starts[index], share.start), last = min(bucket_starts[index + 1], share.end);
    Bucket bucket = buckets[index];
    Cell* cells = histograms + bucket.slot * slot_cells + (group.first_cell - panel_first_cell) + first_column;
    if (last - first <= FEW_ROWS) {
      int column = threadIdx.x % COLUMNS;
      for (int entry = first + threadIdx.x / COLUMNS; entry < last; entry += THREADS / COLUMNS)
        if (column < part.columns) add_directly(part, rows[entry], column, gradients[entry], bucket, cells);
    } else if (is_paired(bucket)) {
      add_rows<true>(part, group.byte_values, rows, gradients, first, last, bucket, cells);
    } else {
      add_rows<false>(part, group.byte_values, rows, gradients, first, last, bucket, cells);
    }
  }
}

extern "C" __global__ void clear_histograms(const Bucket* __restrict__ buckets, Cell* histograms, i64 slot_cells,
                                            i64 panel_cells) {
  Cell* cells = histograms + buckets[blockIdx.y].slot * slot_cells;
  for (i64 i = blockIdx.x * blockDim.x + threadIdx.x; i < panel_cells; i += gridDim.x * blockDim.x) cells[i] = {0, 0};
}

// A thread adds up one cell for every parent in `sums`, which lists children before their parents.
extern "C" __global__ void add_histograms(const int3* __restrict__ sums, int count, Cell* histograms, i64 slot_cells,
                                          i64 panel_cells, i64* bucket_rows) {
  for (i64 i = blockIdx.x * blockDim.x + threadIdx.x; i < panel_cells; i += gridDim.x * blockDim.x) {
    for (int index = 0; index < count; index++) {
      int3 slots = sums[index];
      Cell left = histograms[slots.y * slot_cells + i], right = histograms[slots.z * slot_cells + i];
      histograms[slots.x * slot_cells + i] = {left.gradient + right.gradient, left.hessian + right.hessian};
      if (i == 0) bucket_rows[slots.x] = bucket_rows[slots.y] + bucket_rows[slots.z];
    }
  }
}
