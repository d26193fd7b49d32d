// What all the kernels use. sources.py explains `#take`, and how a kernel gets its pointers.

// A fused multiply-add rounds once where the CPU twins round twice.
#pragma OPENCL FP_CONTRACT OFF
#if HAS_INT64_ATOMICS
#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable
#endif

typedef long i64;
typedef ulong u64;
typedef uint u32;
typedef uchar u8;

#take records.cuh: GROUP_BYTES ENTRY_ROW_BITS ENTRY_ROW_MASK DROPPED_HESSIAN
#take records.cuh: Cell Group Route Move Column SparseChunk Bucket node_of in_bag hash_row

#define ITEM ((int)get_local_id(0))
#define GROUP_X ((int)get_group_id(0))
#define GROUP_Y ((i64)get_group_id(1))

// Runs the body for each index below `count` that falls to this item of the grid's first axis.
#define FOR_GRID(index, count) for (int index = get_global_id(0); index < (count); index += get_global_size(0))
#define FOR_GROUP(index, count) for (int index = ITEM; index < (count); index += ITEMS)

// OpenCL has no pointers between buffers. So a location is the number of an arena, and an offset into it.
typedef struct {
  global u8* starts[MOST_ARENAS];
} Arenas;

static inline global u8* at(const Arenas* arenas, i64 location) {
  return arenas->starts[location >> OFFSET_BITS] + (location & (((i64)1 << OFFSET_BITS) - 1));
}

// The scale is a power of two, so the product is exact and the only rounding is to the integer.
static inline i64 to_fixed_point(float value, float scale) { return convert_long_rte(value * scale); }

static inline i64 words_of_pair(float2 value) { return (i64)as_uint(value.x) + as_uint(value.y); }

// Adds atomically. Without 64-bit atomics, the item whose addition wraps the low word carries into the high one.
static inline void add_to_global(global i64* target, i64 value) {
  if (value == 0) return;
#if HAS_INT64_ATOMICS
  atom_add(target, value);
#else
  u32 before = atomic_add((global u32*)target, (u32)value);
  u32 high = (u32)(value >> 32) + (before + (u32)value < before);
  if (high) atomic_add((global u32*)target + 1, high);
#endif
}

// Adds the sum of the work-group's values to `target`. Every item must call this. `scratch` has ITEMS entries.
static inline void add_group_sum(global i64* target, i64 value, local i64* scratch) {
  const int ADDERS = 16;
  scratch[ITEM] = value;
  barrier(CLK_LOCAL_MEM_FENCE);
  if (ITEM < ADDERS)
    for (int other = ITEM + ADDERS; other < ITEMS; other += ADDERS) scratch[ITEM] += scratch[other];
  barrier(CLK_LOCAL_MEM_FENCE);
  if (ITEM == 0) {
    i64 sum = 0;
    for (int adder = 0; adder < ADDERS; adder++) sum += scratch[adder];
    add_to_global(target, sum);
  }
  barrier(CLK_LOCAL_MEM_FENCE);
}

// Returns the sum of the values of the earlier items. Every item must call this, once. `scratch` has ITEMS entries.
static inline int sum_before(int value, local int* scratch) {
  scratch[ITEM] = value;
  barrier(CLK_LOCAL_MEM_FENCE);
  int sum = 0;
  for (int other = 0; other < ITEM; other++) sum += scratch[other];
  return sum;
}

// Returns the `count` bits (at most 32) that start `bit` bits after `bytes`, in its low bits. The rest are arbitrary.
// It touches no aligned word that lacks a wanted bit, so it never reads beyond a buffer.
static inline u32 load_some_bits(global const u8* bytes, i64 bit, int count) {
  int excess = (size_t)bytes & 3, shift = (bit + 8 * excess) & 31;
  global const u32* word = (global const u32*)(bytes - excess) + ((bit + 8 * excess) >> 5);
  return word[0] >> shift | (shift + count > 32 ? word[1] << (32 - shift) : 0);
}
