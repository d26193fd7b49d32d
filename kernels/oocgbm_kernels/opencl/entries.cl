// Kernels on the entries of sparse features. GROUP_X is always the chunk.
//
// Entries may have been damaged in memory before a checksum says so. So no entry is trusted to point into a buffer.

#take entries.cu: Entry decode

// An item takes one entry, and adds it straight to its row's histogram in tree GROUP_Y.
kernel void add_entries(Arenas arenas, global const SparseChunk* chunks, int first_feature, int end_feature,
                        global const i64* sparse_cells, global const int* nodes, int rows,
                        global const int* node_buckets, int node_count, global const float2* gradients,
                        global const Bucket* buckets, global i64* histograms, i64 slot_cells, i64 panel_first_cell,
                        i64 panel_cells) {
  SparseChunk chunk = chunks[GROUP_X];
  global const u32* words = (global const u32*)at(&arenas, chunk.location);
  FOR_GROUP(index, chunk.entries) {
    Entry entry = decode(words[index], chunk);
    if (entry.feature < first_feature || entry.feature >= end_feature) continue;
    int number = bucket_of(nodes, rows, node_buckets, node_count, entry.row);
    i64 first_cell = sparse_cells[entry.feature], place = first_cell + entry.bin - panel_first_cell;
    if (number < 0 || first_cell < 0 || place >= panel_cells) continue;
    Bucket bucket = buckets[number];
    float2 value = gradients[GROUP_Y * rows + entry.row];
    global i64* cell = histograms + 2 * (bucket.slot * slot_cells + place);
    add_to_global(cell, to_fixed_point(value.x, bucket.gradient_scale));
    add_to_global(cell + 1, to_fixed_point(value.y, bucket.hessian_scale));
  }
}

// Returns the new row of an entry that is kept, and otherwise -1.
static inline int kept_row(Entry entry, global const u8* is_kept, int features, global const int* new_rows, int rows) {
  return entry.feature < features && entry.row < rows && is_kept[entry.feature] ? new_rows[entry.row] : -1;
}

// Each item counts the kept entries in a run of its own. With `targets`, it then writes them after the earlier items'.
kernel void select_entries(Arenas arenas, global const SparseChunk* chunks, global const u8* is_kept, int features,
                           global const int* new_rows, int rows, global const SparseChunk* targets,
                           global int* counts) {
  local int scratch[ITEMS];
  SparseChunk chunk = chunks[GROUP_X];
  global const u32* words = (global const u32*)at(&arenas, chunk.location);
  int each = (chunk.entries + ITEMS - 1) / ITEMS, first = ITEM * each, last = min(first + each, chunk.entries), own = 0;
  for (int index = first; index < last; index++)
    own += kept_row(decode(words[index], chunk), is_kept, features, new_rows, rows) >= 0;
  int place = sum_before(own, scratch);
  if (ITEM == ITEMS - 1) counts[GROUP_X] = place + own;
  if (!targets) return;
  SparseChunk target = targets[GROUP_X];
  for (int index = first; index < last && place < target.entries; index++) {
    int row = kept_row(decode(words[index], chunk), is_kept, features, new_rows, rows);
    if (row < 0) continue;
    u32 others = words[index] & ~(ENTRY_ROW_MASK << chunk.bin_bits);
    ((global u32*)at(&arenas, target.location))[place++] = others | (u32)(row - target.first_row) << chunk.bin_bits;
  }
}
