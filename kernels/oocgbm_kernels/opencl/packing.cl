// Packs features' columns into the strips of a page, and copies features between pages.

#define PACKED_ROWS 16

// Adds `rows` bins of a dense feature. Where its rows follow each other without gaps, one load serves several.
static inline void add_dense(global const u8* bytes, Column column, int first_row, int rows, u32* words) {
  bool has_gaps = column.stride != column.bits;
  u32 loaded = 0;
#pragma unroll
  for (int i = 0; i < PACKED_ROWS; i++) {
    int shift = has_gaps ? 0 : i * column.bits & 31;
    int wanted = has_gaps ? column.bits : min((rows - i) * column.bits, 32);
    if (i < rows && shift == 0)
      loaded = load_some_bits(bytes, column.first + (i64)(first_row + i) * column.stride, wanted);
    words[i] |= (loaded >> shift & ((1 << column.bits) - 1)) << (column.target_bit & 31);
  }
}

// Adds the bins of a sparse feature. Its entries in these rows are found by bisection.
static inline void add_sparse(global const u32* entries, Column column, int first_row, u32* words) {
  u32 first_key = (u32)column.first << ENTRY_ROW_BITS | first_row;
  int next = 0;
  for (int leap = 1 << (31 - clz(column.entries | 1)); leap > 0; leap /= 2)
    if (next + leap <= column.entries && entries[next + leap - 1] >> column.bits < first_key) next += leap;
#pragma unroll
  for (int i = 0; i < PACKED_ROWS; i++) {
    u32 bin = column.fill;
    if (next < column.entries && entries[next] >> column.bits == first_key + i)
      bin ^= column.omitted_bin ^ (entries[next++] & ((1 << column.bits) - 1));
    words[i] |= bin << (column.target_bit & 31);
  }
}

// An item makes one 32-bit word of PACKED_ROWS rows, and its neighbours make the other words of those rows. GROUP_X is
// the strip, GROUP_Y a share of the rows, and the third axis the line of `columns` and `row_ranges`.
kernel void pack_columns(Arenas arenas, global const Column* columns, int line_columns, global const int* word_starts,
                         global const int* widths, global const int* row_ranges, int adds, global const i64* strips) {
  int row_words = widths[GROUP_X] / 4, word = ITEM % row_words, runs = ITEMS / row_words;
  if (ITEM / row_words >= runs) return;
  i64 line = get_group_id(2), start = row_ranges[2 * line];
  int all_rows = row_ranges[2 * line + 1] - start;
  word_starts += GROUP_X * GROUP_WORDS + word;
  global u32* target = (global u32*)at(&arenas, strips[GROUP_X]) + start * row_words + word;

  for (int first_row = (GROUP_Y * runs + ITEM / row_words) * PACKED_ROWS; first_row < all_rows;
       first_row += get_num_groups(1) * runs * PACKED_ROWS) {
    int rows = min(all_rows - first_row, PACKED_ROWS);
    u32 words[PACKED_ROWS] = {0};
    for (int index = word_starts[0]; index < word_starts[1]; index++) {
      Column column = columns[line * line_columns + index];
      global const u8* bytes = at(&arenas, column.location);
      if (column.stride) add_dense(bytes, column, first_row, rows, words);
      else add_sparse((global const u32*)bytes, column, first_row, words);
    }
#pragma unroll
    for (int i = 0; i < PACKED_ROWS; i++) {
      global u32* place = target + (i64)(first_row + i) * row_words;
      if (i < rows) *place = adds ? *place ^ words[i] : words[i];
    }
  }
}

static inline global u32* word_at(const Arenas* arenas, i64 strip, i64 row, int width, int bit) {
  return (global u32*)at(arenas, strip + row * width) + (bit >> 5);
}

// An item rewrites one word of one target row, with all the moves that end in it, so no two items share a word.
kernel void copy_bits(Arenas arenas, global const i64* source_strips, global const int* source_rows, int rows,
                      global const Move* moves, global const int* word_starts, int words,
                      global const i64* target_strips, int first_target_row) {
  for (int index = GROUP_Y; index < words; index += get_num_groups(1)) {
    Move lead = moves[word_starts[index]];
    i64 strip = target_strips[lead.target_strip];
    FOR_GRID(row, rows) {
      global u32* target = word_at(&arenas, strip, first_target_row + row, lead.target_width, lead.target_bit);
      u32 word = *target;
      int source_row = source_rows ? source_rows[row] : row;
      for (int i = word_starts[index]; i < word_starts[index + 1]; i++) {
        Move move = moves[i];
        i64 source_strip = source_strips[move.source_strip];
        u32 source = *word_at(&arenas, source_strip, source_row, move.source_width, move.source_bit);
        u32 mask = 0xffffffffu >> (32 - move.bits), shift = move.target_bit & 31;
        word = (word & ~(mask << shift)) | (source >> (move.source_bit & 31) & mask) << shift;
      }
      *target = word;
    }
  }
}
