// Packs features' columns into the strips of a page. It is a transposition: a column holds one feature of many rows,
// and a strip holds many features of each row.
//
// A thread makes one 32-bit word of ROWS consecutive rows, in registers. Neighbouring threads make the other words of
// those rows, so that a warp's stores fill whole sectors.

#include "records.cuh"
#include "unaligned.cuh"

const int ROWS = 16;

// Adds `rows` bins of a column chunk, whose rows follow each other without gaps.
template <int BITS>
__device__ __forceinline__ void add_packed(const Column& column, int first_row, int rows, u32 (&words)[ROWS]) {
  const int ROWS_PER_LOAD = 32 / BITS < ROWS ? 32 / BITS : ROWS;
#pragma unroll
  for (int first = 0; first < ROWS; first += ROWS_PER_LOAD) {
    if (first >= rows) break;
    u32 bins = load_bits((const u8*)column.location, column.first + (i64)(first_row + first) * BITS,
                         min(rows - first, ROWS_PER_LOAD) * BITS);
#pragma unroll
    for (int i = 0; i < ROWS_PER_LOAD; i++)
      words[first + i] |= (bins >> i * BITS & ((1 << BITS) - 1)) << (column.target_bit & 31);
  }
}

// Adds `rows` bins of a feature that lies in a strip, between other features.
__device__ __forceinline__ void add_strided(const Column& column, int first_row, int rows, u32 (&words)[ROWS]) {
#pragma unroll
  for (int i = 0; i < ROWS; i++) {
    if (i >= rows) break;
    u32 bin = load_bits((const u8*)column.location, column.first + (i64)(first_row + i) * column.stride, column.bits);
    words[i] |= (bin & ((1 << column.bits) - 1)) << (column.target_bit & 31);
  }
}

// Adds the bins of a sparse feature. Its entries in these rows are found by bisection.
__device__ __forceinline__ void add_sparse(const Column& column, int first_row, u32 (&words)[ROWS]) {
  const u32* entries = (const u32*)column.location;
  u32 first_key = (u32)column.first << ENTRY_ROW_BITS | first_row;
  int low = 0, high = column.entries;
  while (low < high) {
    int middle = (low + high) / 2;
    if (entries[middle] >> column.bits < first_key)
      low = middle + 1;
    else
      high = middle;
  }
#pragma unroll
  for (int i = 0; i < ROWS; i++) {
    u32 bin = column.fill;
    if (low < column.entries && entries[low] >> column.bits == first_key + i)
      bin ^= column.omitted_bin ^ (entries[low++] & ((1 << column.bits) - 1));
    words[i] |= bin << (column.target_bit & 31);
  }
}

// blockIdx.x is the strip, blockIdx.y a share of the rows, and blockIdx.z the line of `columns` and `row_ranges`.
extern "C" __global__ void pack_columns(const Column* __restrict__ columns, int line_columns,
                                        const int* __restrict__ word_starts, const int* __restrict__ widths,
                                        const int2* __restrict__ row_ranges, int adds, const i64* __restrict__ strips) {
  int row_words = widths[blockIdx.x] / 4, word = threadIdx.x % row_words, runs_per_block = blockDim.x / row_words;
  if (threadIdx.x / row_words >= runs_per_block) return;
  columns += (i64)blockIdx.z * line_columns;
  word_starts += blockIdx.x * GROUP_WORDS + word;
  int2 range = row_ranges[blockIdx.z];
  int all_rows = range.y - range.x;
  u32* target = (u32*)strips[blockIdx.x] + (i64)range.x * row_words + word;

  for (int first_row = (blockIdx.y * runs_per_block + threadIdx.x / row_words) * ROWS; first_row < all_rows;
       first_row += gridDim.y * runs_per_block * ROWS) {
    int rows = min(all_rows - first_row, ROWS);
    u32 words[ROWS] = {};
    for (int index = word_starts[0]; index < word_starts[1]; index++) {
      Column column = columns[index];
      if (column.stride == 0) add_sparse(column, first_row, words);
      else if (column.stride != column.bits) add_strided(column, first_row, rows, words);
      else if (column.bits == 8) add_packed<8>(column, first_row, rows, words);
      else if (column.bits == 4) add_packed<4>(column, first_row, rows, words);
      else if (column.bits == 2) add_packed<2>(column, first_row, rows, words);
      else if (column.bits == 1) add_packed<1>(column, first_row, rows, words);
      else add_packed<16>(column, first_row, rows, words);
    }
#pragma unroll
    for (int i = 0; i < ROWS; i++) {
      if (i >= rows) break;
      u32* place = target + (i64)(first_row + i) * row_words;
      *place = adds ? *place ^ words[i] : words[i];
    }
  }
}
