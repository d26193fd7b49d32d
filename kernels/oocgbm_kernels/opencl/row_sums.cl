// Sweeps over row state that need no float64. GROUP_Y is the tree, or the line.

#take gradients.cu: EXPONENTS
#take quantising.cu: quantised

kernel void count_exponents(global const uint2* gradients, int rows, global i64* exponent_counts) {
  local u32 counts[2 * (EXPONENTS + 1)];
  const int LINE = EXPONENTS + 1;
  FOR_GROUP(i, 2 * LINE) counts[i] = 0;
  barrier(CLK_LOCAL_MEM_FENCE);
  uint2 largest = (uint2)(0);
  FOR_GRID(row, rows) {
    uint2 size = gradients[GROUP_Y * rows + row] & 0x7fffffffu;
    atomic_inc(counts + (size.x >> 23));
    atomic_inc(counts + LINE + (size.y >> 23));
    largest = max(largest, size);
  }
  atomic_max(counts + EXPONENTS, largest.x);
  atomic_max(counts + LINE + EXPONENTS, largest.y);
  barrier(CLK_LOCAL_MEM_FENCE);
  FOR_GROUP(i, 2 * LINE) {
    global i64* target = exponent_counts + GROUP_Y * 2 * LINE + i;
    // The bits of the largest size fit the low word.
    if (i % LINE == EXPONENTS) atomic_max((global u32*)target, counts[i]);
    else add_to_global(target, counts[i]);
  }
}

kernel void quantise(global const float2* gradients, int rows, i64 first_row, global const i64* row_numbers,
                     float largest_gradient, float largest_hessian, float gradient_steps, float hessian_steps, u64 key,
                     global float2* target) {
  FOR_GRID(row, rows) {
    float2 value = gradients[row];
    u32 draws = key ? hash_row(key, row_numbers ? row_numbers[row] : first_row + row) >> 32 : 0x80008000u;
    value.x = quantised(value.x, largest_gradient, gradient_steps, draws >> 16);
    if (as_uint(value.y) != DROPPED_HESSIAN)
      value.y = quantised(value.y, largest_hessian, hessian_steps, draws & 65535);
    target[row] = value;
  }
}

static inline void add_to_local(local u32* low_and_high, i64 value) {
  u32 before = atomic_add(low_and_high, (u32)value);
  atomic_add(low_and_high + 1, (u32)(value >> 32) + (before + (u32)value < before));
}

// The first `local_leaves` leaves are summed in five local `words` each: two sums of two words, and a count.
kernel void sum_leaves(global const int* nodes, int rows, global const int* node_leaves, int node_count,
                       global const float2* gradients, global const float2* scales, int leaves, int local_leaves,
                       global i64* totals, global i64* gradient_sums, local u32* words) {
  local i64 scratch[ITEMS];
  FOR_GROUP(i, 5 * local_leaves) words[i] = 0;
  barrier(CLK_LOCAL_MEM_FENCE);
  totals += GROUP_Y * leaves * 3;
  float2 scale = scales[GROUP_Y];
  i64 spent = 0;
  FOR_GRID(row, rows) {
    float2 value = gradients[GROUP_Y * rows + row];
    spent += words_of_pair(value);
    int leaf = bucket_of(nodes, rows, node_leaves, node_count, row);
    if (leaf < 0) continue;
    i64 gradient = to_fixed_point(value.x, scale.x), hessian = to_fixed_point(value.y, scale.y);
    if (leaf < local_leaves) {
      add_to_local(words + 5 * leaf, gradient);
      add_to_local(words + 5 * leaf + 2, hessian);
      atomic_inc(words + 5 * leaf + 4);
    } else {
      add_to_global(totals + 3 * leaf, gradient);
      add_to_global(totals + 3 * leaf + 1, hessian);
      add_to_global(totals + 3 * leaf + 2, 1);
    }
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  FOR_GROUP(i, 3 * local_leaves) {
    local const u32* sum = words + i / 3 * 5 + i % 3 * 2;
    add_to_global(totals + i, (u64)(i % 3 == 2 ? 0 : sum[1]) << 32 | sum[0]);
  }
  // Adding 0 touches nothing, so `gradient_sums` may be null.
  add_group_sum(gradient_sums + GROUP_Y, gradient_sums ? -spent : 0, scratch);
}

kernel void add_word_sums(global const u8* values, int lines, int count, int value_bytes, int factor,
                          global const i64* expected, global i64* totals) {
  local i64 scratch[ITEMS];
  for (i64 line = GROUP_Y; line < lines; line += get_num_groups(1)) {
    global const u8* first = values + line * count * value_bytes;
    i64 sum = 0;
    FOR_GRID(index, count) sum += value_bytes == 1 ? first[index] : ((global const u32*)first)[index];
    add_group_sum(totals + line, factor * sum - (expected && get_global_id(0) == 0 ? expected[line] : 0), scratch);
  }
}
