// Gradient histograms of packed bins. A work-group takes a share of the row list and some bytes of each row, and sums
// them in 32 KB of local memory. The 32-bit sums may wrap, and the item that wraps one adds the lost 2^32 to the int64
// histogram.

#define LOCAL_SUMS 8192
#define COLUMNS 16
#define PAIRS 4
#define PAIR_SLOTS (LOCAL_SUMS / 2 / PAIRS)

// A share has enough rows to pay for its flush, and few enough that its sums rarely wrap.
#define LEAST_SHARE_ROWS 2048
#define MOST_SHARE_ROWS 32768

// Up to this many rows, adding straight to global memory beats clearing and flushing the local sums.
#define FEW_ROWS 16
#define FEW_WIDE_ROWS 128

typedef struct {
  int start, end, first_bucket;
} Share;

// Returns this work-group's share of the list, which may hold rows of several buckets. Only the device knows how long
// the list is, so the grid is made for the longest, and its spare groups get nothing. `filling` shares fill the device.
static inline Share share_of_list(global const int* bucket_starts, int bucket_count, int filling) {
  int listed = bucket_starts[bucket_count];
  int most = min(listed / LEAST_SHARE_ROWS + 1, (int)get_num_groups(1));
  i64 shares = min(max(listed / MOST_SHARE_ROWS + 1, filling), most);
  Share share = {0, 0, 0};
  if (GROUP_Y >= shares) return share;
  share.start = listed * GROUP_Y / shares, share.end = listed * (GROUP_Y + 1) / shares;
  for (int leap = 1 << (31 - clz(bucket_count)); leap > 0; leap /= 2) {
    int later = share.first_bucket + leap;
    if (later < bucket_count && bucket_starts[later] <= share.start) share.first_bucket = later;
  }
  return share;
}

// Adds to the bin of each feature of one column. `value` is the column's byte, or two for a 16-bit feature.
static void add_to_features(global Cell* column_cells, int bits, u32 value, i64 gradient, i64 hessian) {
  for (int shift = 0, line = 0; bits && shift < 8; shift += bits, line += 1 << bits) {
    global i64* cell = (global i64*)(column_cells + (line + (value >> shift & ((1 << bits) - 1))) * GROUP_BYTES);
    add_to_global(cell, gradient);
    add_to_global(cell + 1, hessian);
  }
}

// Adds `value` to a local sum. Returns 1 if that wraps it, and otherwise 0.
static inline u32 add_and_wrap(local u32* sum, int value) {
  u32 before = atomic_add(sum, (u32)value), after = before + (u32)value;
  return ((before ^ after) & ((u32)value ^ after)) >> 31;
}

static inline i64 lost_by_wrapping(int value) { return value < 0 ? -((i64)1 << 32) : (i64)1 << 32; }

static inline bool fits_a_word(float2 scaled) { return fmax(fabs(scaled.x), fabs(scaled.y)) < 2147483648.0f; }

// Adds one row's `columns` bytes to `sums`, which is [256 byte values][gradient, hessian][COLUMNS]. Of 32 neighbouring
// items, each starts on another column or sum, so that they stay on different banks whatever the data.
static inline void add_row(local u32* sums, global const u8* bytes, int columns, bool is_aligned, int2 value,
                           global const u8* column_bits, global Cell* cells) {
  global const u32* some = (global const u32*)bytes;
  uint4 loaded = is_aligned ? *(global const uint4*)bytes
                            : (uint4)(some[0], columns > 4 ? some[1] : 0u, columns > 8 ? some[2] : 0u,
                                      columns > 12 ? some[3] : 0u);
  int order = ITEM % COLUMNS, first_sum = ITEM & COLUMNS;
  int one = first_sum ? value.y : value.x, other = first_sum ? value.x : value.y;
  if (order & 4) loaded = loaded.yxwz;
  if (order & 8) loaded = loaded.zwxy;
  u32 words[4] = {loaded.x, loaded.y, loaded.z, loaded.w}, wraps = 0;
#pragma unroll
  for (int turn = 0; turn < COLUMNS; turn++) {
    int column = turn ^ order, place = (words[turn / 4] >> 8 * (column & 3) & 255) * 2 * COLUMNS + first_sum + column;
    wraps = wraps << 1 | add_and_wrap(sums + place, one);
    wraps = wraps << 1 | add_and_wrap(sums + (place ^ COLUMNS), other);
  }
  while (wraps) {
    int addition = clz(wraps), column = addition / 2 ^ order;
    wraps ^= 0x80000000u >> addition;
    bool is_hessian = (addition & 1) != (first_sum != 0);
    i64 lost = lost_by_wrapping(is_hessian ? value.y : value.x);
    if (column < columns)
      add_to_features(cells + column, column_bits[column], bytes[column], is_hessian ? 0 : lost, is_hessian ? lost : 0);
  }
}

// Adds the local sums to the histogram. A feature's bin gets the sums of all the byte values that hold that bin.
static inline void flush_columns(local const u32* sums, global const u8* column_bits, int byte_values,
                                 global Cell* cells) {
  int is_hessian = ITEM % 2, column = ITEM / 2 % COLUMNS, bits = column_bits[column];
  int lines = bits == 0 ? 0 : bits == 8 ? byte_values : 8 / bits << bits;
  for (int line = ITEM / 2 / COLUMNS; line < lines; line += ITEMS / 2 / COLUMNS) {
    int shift = (line >> bits) * bits, bin = line & ((1 << bits) - 1), below = (1 << shift) - 1;
    i64 sum = 0;
    for (int others = 0; others < 256 >> bits; others++) {
      int byte = (others & ~below) << bits | bin << shift | (others & below);
      sum += (int)sums[(2 * byte + is_hessian) * COLUMNS + column];
    }
    add_to_global((global i64*)(cells + line * GROUP_BYTES + column) + is_hessian, sum);
  }
}

// GROUP_X is half a strip, and GROUP_Y the share. Each byte is summed as one feature, whatever is packed in it.
kernel void build_histograms(Arenas arenas, global const i64* strips, global const int* strip_groups,
                             global const Group* groups, global const u8* column_bits, global const int* rows,
                             global const float2* gradients, global const int* bucket_starts,
                             global const Bucket* buckets, int bucket_count, global Cell* histograms, i64 slot_cells,
                             i64 panel_first_cell, int filling) {
  local u32 sums[LOCAL_SUMS];
  int strip = GROUP_X / 2, first_column = GROUP_X % 2 * COLUMNS;
  Group group = groups[strip_groups[strip]];
  int columns = min(group.width - first_column, COLUMNS);
  if (columns <= 0 || group.byte_values == 0) return;
  global const u8* part = at(&arenas, strips[strip]) + first_column;
  column_bits += (i64)strip_groups[strip] * GROUP_BYTES + first_column;

  Share share = share_of_list(bucket_starts, bucket_count, filling);
  for (int index = share.first_bucket; index < bucket_count && bucket_starts[index] < share.end; index++) {
    int first = max(bucket_starts[index], share.start), last = min(bucket_starts[index + 1], share.end);
    Bucket bucket = buckets[index];
    float2 scale = (float2)(bucket.gradient_scale, bucket.hessian_scale);
    global Cell* cells = histograms + bucket.slot * slot_cells + (group.first_cell - panel_first_cell) + first_column;
    bool is_small = last - first <= FEW_ROWS;
    FOR_GROUP(i, is_small ? 0 : group.byte_values * 2 * COLUMNS) sums[i] = 0;
    barrier(CLK_LOCAL_MEM_FENCE);
    // The items share out the columns of a small bucket, and the rows of any other.
    int team = is_small ? COLUMNS : 1;
    for (int entry = first + (is_small ? ITEM / COLUMNS : ITEM); entry < last; entry += ITEMS / team) {
      global const u8* bytes = part + (i64)rows[entry] * group.width;
      float2 scaled = gradients[entry] * scale;
      if (!is_small && fits_a_word(scaled)) {
        add_row(sums, bytes, columns, group.width % COLUMNS == 0, convert_int2_rte(scaled), column_bits, cells);
      } else {
        long2 value = convert_long2_rte(scaled);
        for (int column = ITEM & (team - 1); column < columns; column += team)
          add_to_features(cells + column, column_bits[column], bytes[column], value.x, value.y);
      }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    if (!is_small) flush_columns(sums, column_bits, group.byte_values, cells);
    barrier(CLK_LOCAL_MEM_FENCE);
  }
}

// A *pair* of bytes is one 16-bit feature, whose slot is its bin, or two bytes of narrower features, which take slots 0
// to 255 and 256 to 511. `bits` and `cells` are those of its first byte.
static inline void add_to_pair(global Cell* cells, global const u8* bits, int slot, i64 gradient, i64 hessian) {
  int column = bits[0] == 16 ? 0 : slot >> 8;
  add_to_features(cells + column, bits[column], slot - 256 * column, gradient, hessian);
}

// This takes the groups that hold a 16-bit feature, PAIRS pairs to a work-group. Its local sums are
// [slots][gradient, hessian][PAIRS]. Later bins go straight to global memory; the commonest categories have the lowest.
kernel void build_wide_histograms(Arenas arenas, global const i64* strips, global const int* strip_groups,
                                  global const Group* groups, global const u8* column_bits, global const int* rows,
                                  global const float2* gradients, global const int* bucket_starts,
                                  global const Bucket* buckets, int bucket_count, global Cell* histograms,
                                  i64 slot_cells, i64 panel_first_cell, int filling) {
  local u32 sums[LOCAL_SUMS];
  const int PARTS = GROUP_BYTES / 2 / PAIRS;
  int strip = GROUP_X / PARTS, first_column = GROUP_X % PARTS * 2 * PAIRS, column = first_column + ITEM % PAIRS * 2;
  Group group = groups[strip_groups[strip]];
  if (group.byte_values != 0 || first_column >= group.width) return;
  global const u8* part = at(&arenas, strips[strip]) + column;
  global const u8* bits = column_bits + (i64)strip_groups[strip] * GROUP_BYTES + column;
  int features = column >= group.width ? 0 : bits[1] ? 2 : 1;

  Share share = share_of_list(bucket_starts, bucket_count, filling);
  for (int index = share.first_bucket; index < bucket_count && bucket_starts[index] < share.end; index++) {
    int first = max(bucket_starts[index], share.start), last = min(bucket_starts[index + 1], share.end);
    Bucket bucket = buckets[index];
    global Cell* cells = histograms + bucket.slot * slot_cells + (group.first_cell - panel_first_cell) + column;
    int slots = last - first > FEW_WIDE_ROWS ? PAIR_SLOTS : 0;
    FOR_GROUP(i, slots * 2 * PAIRS) sums[i] = 0;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int entry = first + ITEM / PAIRS; features && entry < last; entry += ITEMS / PAIRS) {
      int both = *(global const ushort*)(part + (i64)rows[entry] * group.width);
      float2 scaled = gradients[entry] * (float2)(bucket.gradient_scale, bucket.hessian_scale);
      for (int feature = 0; feature < features; feature++) {
        int slot = feature ? 256 + (both >> 8) : bits[0] == 16 ? both : both & 255;
        long2 rest = convert_long2_rte(scaled);
        if (slot < slots && fits_a_word(scaled)) {
          local u32* sum = sums + slot * 2 * PAIRS + ITEM % PAIRS;
          rest.x = add_and_wrap(sum, rest.x) ? lost_by_wrapping(rest.x) : 0;
          rest.y = add_and_wrap(sum + PAIRS, rest.y) ? lost_by_wrapping(rest.y) : 0;
        }
        if (rest.x | rest.y) add_to_pair(cells, bits, slot, rest.x, rest.y);
      }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int slot = ITEM / PAIRS; slot < slots; slot += ITEMS / PAIRS) {
      int gradient = sums[slot * 2 * PAIRS + ITEM % PAIRS], hessian = sums[(slot * 2 + 1) * PAIRS + ITEM % PAIRS];
      if (gradient | hessian) add_to_pair(cells, bits, slot, gradient, hessian);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }
}

kernel void clear_histograms(global const Bucket* buckets, global long2* histograms, i64 slot_cells, i64 panel_cells) {
  global long2* cells = histograms + buckets[GROUP_Y].slot * slot_cells;
  for (i64 i = get_global_id(0); i < panel_cells; i += get_global_size(0)) cells[i] = (long2)(0);
}

// An item adds up one cell for every parent in `sums`, which lists children before their parents.
kernel void add_histograms(global const int* sums, int count, global long2* histograms, i64 slot_cells, i64 panel_cells,
                           global i64* bucket_rows) {
  for (i64 i = get_global_id(0); i < panel_cells; i += get_global_size(0)) {
    for (int index = 0; index < count; index++) {
      int parent = sums[3 * index], left = sums[3 * index + 1], right = sums[3 * index + 2];
      histograms[parent * slot_cells + i] = histograms[left * slot_cells + i] + histograms[right * slot_cells + i];
      if (i == 0) bucket_rows[parent] = bucket_rows[left] + bucket_rows[right];
    }
  }
}
