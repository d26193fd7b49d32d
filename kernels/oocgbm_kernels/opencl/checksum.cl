// Computes the store's checksum, 64-bit XXH3 with seed 0, of ranges of the device's memory. The arithmetic is that of
// checksum.cu, which explains it.

#define load_bits(bytes, bit) load_some_bits(bytes, bit, 32)
#define __umul64hi mul_hi
#define __byte_perm(word, unused, order) pick_bytes(word, order)

// Picks the bytes of `word` that the hexadecimal digits of `order` name.
static inline u32 pick_bytes(u32 word, u32 order) {
  u32 picked = 0;
  for (int byte = 0; byte < 4; byte++) picked |= (word >> 8 * (order >> 4 * byte & 3) & 255) << 8 * byte;
  return picked;
}

#take checksum.cu: MOST_SHORT_BYTES WORDS PRIME32 START SECRET secret_at word_of fold avalanche mix_16_bytes
#take checksum.cu: hash_up_to_16_bytes hash_short stripe_term

// One work-group hashes one range. Each WORDS items sum a round, and the first WORDS fold the rounds in, in order.
kernel void checksum_ranges(Arenas arenas, global const i64* extents, global u64* checksums, global i64* total) {
  local u64 sums[ITEMS];
  global const u8* bytes = at(&arenas, extents[2 * GROUP_X]);
  i64 size = extents[2 * GROUP_X + 1], rounds = (size - 1) / ROUND_BYTES;
  int word = ITEM % WORDS;
  u64 accumulator = START[word];
  for (i64 first = 0; first < rounds; first += ITEMS / WORDS) {
    i64 own = first + ITEM / WORDS;
    u64 sum = 0;
    for (int stripe = 0; stripe < STRIPES && own < rounds; stripe++)
      sum += stripe_term(bytes + own * ROUND_BYTES + stripe * STRIPE_BYTES, word, SECRET[stripe + word]);
    sums[ITEM] = sum;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int i = 0; ITEM < WORDS && i < ITEMS / WORDS && first + i < rounds; i++) {
      accumulator += sums[i * WORDS + word];
      accumulator = (accumulator ^ accumulator >> 47 ^ SECRET[STRIPES + word]) * PRIME32;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }
  if (ITEM < WORDS && size > MOST_SHORT_BYTES) {
    // Add the whole stripes that are left, and then the last 64 bytes, which may overlap them.
    for (int stripe = 0; stripe < (size - 1) % ROUND_BYTES / STRIPE_BYTES; stripe++)
      accumulator += stripe_term(bytes + rounds * ROUND_BYTES + stripe * STRIPE_BYTES, word, SECRET[stripe + word]);
    accumulator += stripe_term(bytes + size - STRIPE_BYTES, word, secret_at(121 + 8 * word));
    sums[word] = accumulator ^ secret_at(11 + 8 * word);
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  if (ITEM != 0) return;
  u64 hash = size * PRIME64;
  if (size > MOST_SHORT_BYTES) {
    for (int pair = 0; pair < WORDS; pair += 2) hash += fold(sums[pair], sums[pair + 1]);
    hash = avalanche(hash);
  } else {
    hash = hash_short(bytes, size);
  }
  checksums[GROUP_X] = hash;
  if (total) add_to_global(total, hash);
}
