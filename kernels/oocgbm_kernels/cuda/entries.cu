// Kernels on the entries of sparse features. blockIdx.x is always the chunk.
//
// Entries may have been damaged in memory before a checksum says so. So no entry is trusted to point into a buffer.

#include "records.cuh"

struct Entry {
  int feature, row, bin;  // The row counts from the start of the span.
};

__device__ __forceinline__ Entry decode(u32 word, const SparseChunk& chunk) {
  u32 key = word >> chunk.bin_bits;
  return {chunk.first_feature + (int)(key >> ENTRY_ROW_BITS), chunk.first_row + (int)(key & ENTRY_ROW_MASK),
          (int)(word & ((1 << chunk.bin_bits) - 1))};
}

// A thread takes one entry, and looks up its row's histogram in tree blockIdx.y. The features' cells are too many for
// shared memory, and most get few entries, so the sums go straight to global memory.
extern "C" __global__ void add_entries(const SparseChunk* __restrict__ chunks, int first_feature, int end_feature,
                                       const i64* __restrict__ sparse_cells, const int* __restrict__ nodes,
                                       const float2* __restrict__ gradients, int rows,
                                       const int* __restrict__ node_buckets, int node_count,
                                       const Bucket* __restrict__ buckets, Cell* histograms, i64 slot_cells,
                                       i64 panel_first_cell, i64 panel_cells) {
  SparseChunk chunk = chunks[blockIdx.x];
  nodes += (i64)blockIdx.y * rows;
  gradients += (i64)blockIdx.y * rows;
  node_buckets += (i64)blockIdx.y * node_count;
  FOR_BLOCK(index, chunk.entries) {
    Entry entry = decode(((const u32*)chunk.location)[index], chunk);
    if (entry.feature < first_feature || entry.feature >= end_feature || entry.row >= rows) continue;
    int word = nodes[entry.row], number = in_bag(word) ? node_buckets[node_of(word)] : -1;
    if (number < 0) continue;
    i64 first_cell = sparse_cells[entry.feature], place = first_cell + entry.bin - panel_first_cell;
    if (first_cell < 0 || place >= panel_cells) continue;
    Bucket bucket = buckets[number];
    float2 value = gradients[entry.row];
    Cell* cell = histograms + bucket.slot * slot_cells + place;
    atomic_add(&cell->gradient, to_fixed_point(value.x, bucket.gradient_scale));
    atomic_add(&cell->hessian, to_fixed_point(value.y, bucket.hessian_scale));
  }
}

// One warp keeps some of a chunk's entries, in their order. Without `targets` it only counts them.
extern "C" __global__ void select_entries(const SparseChunk* __restrict__ chunks, const u8* __restrict__ is_kept,
                                          int features, const int* __restrict__ new_rows, int rows,
                                          const SparseChunk* __restrict__ targets, int* counts) {
  SparseChunk chunk = chunks[blockIdx.x];
  int count = 0;
  for (int first = 0; first < chunk.entries; first += WARP) {
    int index = first + threadIdx.x, row = -1;
    u32 word = index < chunk.entries ? ((const u32*)chunk.location)[index] : 0;
    Entry entry = decode(word, chunk);
    if (index < chunk.entries && entry.feature < features && entry.row < rows && is_kept[entry.feature])
      row = new_rows[entry.row];
    u32 kept = __ballot_sync(WHOLE_WARP, row >= 0);
    int place = count + __popc(kept & ((1u << threadIdx.x) - 1));
    if (targets && row >= 0 && place < targets[blockIdx.x].entries) {
      u32 row_field = (u32)(row - targets[blockIdx.x].first_row) << chunk.bin_bits;
      ((u32*)targets[blockIdx.x].location)[place] = word & ~(ENTRY_ROW_MASK << chunk.bin_bits) | row_field;
    }
    count += __popc(kept);
  }
  if (threadIdx.x == 0) counts[blockIdx.x] = count;
}
