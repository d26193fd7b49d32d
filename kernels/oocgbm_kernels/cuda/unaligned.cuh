// Loads from bins that lie as they do in a store's files, where a chunk may start at any byte.

// Returns the `count` bits (at most 32) that start `bit` bits after `bytes`, in its low bits. The rest are arbitrary.
// It touches no aligned word that lacks a wanted bit, so it never reads beyond a buffer.
__device__ __forceinline__ u32 load_bits(const u8* bytes, i64 bit, int count = 32) {
  bit += 8 * ((u64)bytes & 3);
  const u32* word = (const u32*)((u64)bytes & ~3ull) + (bit >> 5);
  int shift = bit & 31;
  return __funnelshift_r(__ldg(word), shift + count > 32 ? __ldg(word + 1) : 0, shift);
}
