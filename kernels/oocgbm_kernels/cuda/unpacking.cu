// Turns stored columns and sparse rows into the matrices that trees read, which have a line for each column.
// VALUE is the type of the sparse rows' values.

#include "records.cuh"
#include "unaligned.cuh"

struct StoredColumn {
  i64 offset;
  int entries, feature, bits, omitted_bin;
};

// blockIdx.x is the feature, and blockIdx.y counts the store's blocks from the one that holds `first_row`.
extern "C" __global__ void unpack_columns(const u8* __restrict__ chunks, const StoredColumn* __restrict__ columns,
                                          int block_rows, int first_row, int all_rows, unsigned short* bins) {
  i64 block = first_row / block_rows + blockIdx.y, block_start = block * block_rows;
  i64 start = max(block_start, (i64)first_row);
  int rows = min(block_start + block_rows, (i64)first_row + all_rows) - start;
  StoredColumn column = columns[block * gridDim.x + blockIdx.x];
  const u8* source = chunks + column.offset;
  u32 mask = (1u << column.bits) - 1;
  bins += (i64)blockIdx.x * all_rows + (start - first_row);
  start -= block_start;
  if (column.entries < 0) {
    FOR_BLOCK(row, rows) bins[row] = load_bits(source, (start + row) * column.bits, column.bits) & mask;
    return;
  }

  FOR_BLOCK(row, rows) bins[row] = column.omitted_bin;
  __syncthreads();
  i64 first_key = ((i64)column.feature << ENTRY_ROW_BITS) + start;
  int low = 0, high = column.entries;
  while (low < high) {
    int middle = (low + high) / 2;
    if (load_bits(source, 32ll * middle) >> column.bits < first_key)
      low = middle + 1;
    else
      high = middle;
  }
  for (int index = low + threadIdx.x; index < column.entries; index += blockDim.x) {
    u32 entry = load_bits(source, 32ll * index);
    i64 row = (entry >> column.bits) - first_key;
    if (row >= rows) break;
    bins[row] = entry & mask;
  }
}

extern "C" __global__ void fill_columns(const VALUE* __restrict__ fill, int columns, int rows, VALUE* values) {
  for (int column = blockIdx.y; column < columns; column += gridDim.y)
    FOR_GRID(row, rows) values[(i64)column * rows + row] = fill[column];
}

// A thread takes a row's entries in order, so that repeated ones add up as they do on the CPU.
extern "C" __global__ void spread_entries(const i64* __restrict__ starts, const int* __restrict__ columns,
                                          const VALUE* __restrict__ given, int rows, VALUE* values) {
  FOR_GRID(row, rows) {
    for (i64 entry = starts[row]; entry < starts[row + 1]; entry++)
      if (columns[entry] >= 0) values[(i64)columns[entry] * rows + row] = 0;
    for (i64 entry = starts[row]; entry < starts[row + 1]; entry++)
      if (columns[entry] >= 0) values[(i64)columns[entry] * rows + row] += given[entry];
  }
}
