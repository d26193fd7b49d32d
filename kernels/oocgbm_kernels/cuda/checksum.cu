// Computes the store's checksum, 64-bit XXH3 with seed 0, of ranges of GPU memory. Hashing on the host would cost a
// third of the read rate, and would not cover the copy.
//
// One thread hashes a range of up to 240 bytes. A longer one is rounds of 16 stripes of 8 words. What a round adds to
// each of the 8 accumulators does not depend on the accumulator. So a block computes many rounds' sums at once, and 8
// threads then fold them in, in order.

#include "records.cuh"
#include "unaligned.cuh"

const int THREADS = 256, MOST_SHORT_BYTES = 240;
const int WORDS = 8, STRIPE_BYTES = 64, STRIPES = 16, ROUND_BYTES = STRIPES * STRIPE_BYTES;
const int ROUNDS_AT_ONCE = THREADS / WORDS;
const u64 PRIME32 = 0x9e3779b1ull, PRIME64 = 0x9e3779b185ebca87ull;

__device__ const u64 START[WORDS] = {0xc2b2ae3dull,         PRIME64,       0xc2b2ae3d27d4eb4full, 0x165667b19e3779f9ull,
                                     0x85ebca77c2b2ae63ull, 0x85ebca77ull, 0x27d4eb2f165667c5ull, PRIME32};

__device__ const u64 SECRET[24] = {
    0xbe4ba423396cfeb8ull, 0x1cad21f72c81017cull, 0xdb979083e96dd4deull, 0x1f67b3b7a4a44072ull, 0x78e5c0cc4ee679cbull,
    0x2172ffcc7dd05a82ull, 0x8e2443f7744608b8ull, 0x4c263a81e69035e0ull, 0xcb00c391bb52283cull, 0xa32e531b8b65d088ull,
    0x4ef90da297486471ull, 0xd8acdea946ef1938ull, 0x3f349ce33f76faa8ull, 0x1d4f0bc7c7bbdcf9ull, 0x3159b4cd4be0518aull,
    0x647378d9c97e9fc8ull, 0xc3ebd33483acc5eaull, 0xeb6313faffa081c5ull, 0x49daf0b751dd0d17ull, 0x9e68d429265516d3ull,
    0xfca1477d58be162bull, 0xce31d07ad1b8f88full, 0x280416958f3acb45ull, 0x7e404bbbcafbd7afull};

// Returns eight bytes of the secret, from any offset.
__device__ u64 secret_at(int offset) {
  int shift = offset % 8 * 8;
  return SECRET[offset / 8] >> shift | (shift ? SECRET[offset / 8 + 1] << (64 - shift) : 0);
}

__device__ __forceinline__ u64 word_of(const u8* bytes, int word = 0) {
  return load_bits(bytes, 64 * word) | (u64)load_bits(bytes, 64 * word + 32) << 32;
}

// Multiplies to 128 bits, and folds the halves together.
__device__ __forceinline__ u64 fold(u64 one, u64 other) { return one * other ^ __umul64hi(one, other); }

__device__ __forceinline__ u64 avalanche(u64 hash) {
  hash = (hash ^ hash >> 37) * 0x165667919e3779f9ull;
  return hash ^ hash >> 32;
}

__device__ u64 mix_16_bytes(const u8* bytes, int secret) {
  return fold(word_of(bytes) ^ secret_at(secret), word_of(bytes, 1) ^ secret_at(secret + 8));
}

__device__ u64 hash_up_to_16_bytes(const u8* bytes, int size) {
  if (size > 8) {
    u64 low = word_of(bytes) ^ SECRET[3] ^ SECRET[4], high = word_of(bytes + size - 8) ^ SECRET[5] ^ SECRET[6];
    u64 reversed = (u64)__byte_perm(low, 0, 0x0123) << 32 | __byte_perm(low >> 32, 0, 0x0123);
    return avalanche(size + reversed + high + fold(low, high));
  }
  if (size >= 4) {
    const u64 FACTOR = 0x9fb21c651e98df25ull;
    u64 hash = ((u64)load_bits(bytes, 0) << 32 | load_bits(bytes + size - 4, 0)) ^ SECRET[1] ^ SECRET[2];
    hash = (hash ^ (hash << 49 | hash >> 15) ^ (hash << 24 | hash >> 40)) * FACTOR;
    hash = (hash ^ (hash >> 35) + size) * FACTOR;
    return hash ^ hash >> 28;
  }
  u64 hash = SECRET[7] ^ SECRET[8];
  if (size) {
    u32 joined = (u32)bytes[size / 2] << 24 | bytes[0] << 16 | size << 8 | bytes[size - 1];
    hash = joined ^ (u32)(SECRET[0] ^ SECRET[0] >> 32);
  }
  hash = (hash ^ hash >> 33) * START[2];
  hash = (hash ^ hash >> 29) * START[3];
  return hash ^ hash >> 32;
}

__device__ u64 hash_short(const u8* bytes, int size) {
  if (size <= 16) return hash_up_to_16_bytes(bytes, size);
  u64 hash = size * PRIME64;
  if (size <= 128) {
    for (int i = 0; 32 * i < size; i++)
      hash += mix_16_bytes(bytes + 16 * i, 32 * i) + mix_16_bytes(bytes + size - 16 * (i + 1), 32 * i + 16);
    return avalanche(hash);
  }
  for (int i = 0; i < 8; i++) hash += mix_16_bytes(bytes + 16 * i, 16 * i);
  hash = avalanche(hash);
  for (int i = 8; i < size / 16; i++) hash += mix_16_bytes(bytes + 16 * i, 16 * (i - 8) + 3);
  return avalanche(hash + mix_16_bytes(bytes + size - 16, 119));
}

// Returns what a stripe adds to one accumulator.
__device__ __forceinline__ u64 stripe_term(const u8* stripe, int word, u64 key) {
  u64 keyed = word_of(stripe, word) ^ key;
  return (keyed & 0xffffffffull) * (keyed >> 32) + word_of(stripe, word ^ 1);
}

__device__ void report(u64 checksum, u64* checksums, u64* total) {
  checksums[blockIdx.x] = checksum;
  if (total) atomicAdd(total, checksum);
}

// One block hashes one range. `extents` holds each range's address and size.
extern "C" __global__ void __launch_bounds__(THREADS)
    checksum_ranges(const i64* __restrict__ extents, u64* checksums, u64* total) {
  __shared__ u64 sums[THREADS];
  const u8* bytes = (const u8*)extents[2 * blockIdx.x];
  i64 size = extents[2 * blockIdx.x + 1], rounds = (size - 1) / ROUND_BYTES;
  if (size <= MOST_SHORT_BYTES) {
    if (threadIdx.x == 0) report(hash_short(bytes, size), checksums, total);
    return;
  }
  int word = threadIdx.x % WORDS;
  u64 accumulator = START[word], scramble_key = SECRET[STRIPES + word];

  for (i64 first = 0; first < rounds; first += ROUNDS_AT_ONCE) {
    i64 round = first + threadIdx.x / WORDS;
    u64 sum = 0;
    if (round < rounds) {
#pragma unroll 8
      for (int stripe = 0; stripe < STRIPES; stripe++)
        sum += stripe_term(bytes + round * ROUND_BYTES + stripe * STRIPE_BYTES, word, SECRET[stripe + word]);
    }
    __syncthreads();
    sums[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x >= WORDS) continue;
    for (int i = 0; i < ROUNDS_AT_ONCE && first + i < rounds; i++) {
      accumulator += sums[i * WORDS + word];
      accumulator = (accumulator ^ accumulator >> 47 ^ scramble_key) * PRIME32;
    }
  }
  if (threadIdx.x >= WORDS) return;

  // Add the whole stripes that are left, and then the last 64 bytes, which may overlap them.
  for (int stripe = 0; stripe < (size - 1) % ROUND_BYTES / STRIPE_BYTES; stripe++)
    accumulator += stripe_term(bytes + rounds * ROUND_BYTES + stripe * STRIPE_BYTES, word, SECRET[stripe + word]);
  accumulator += stripe_term(bytes + size - STRIPE_BYTES, word, secret_at(121 + 8 * word));

  u64 keyed = accumulator ^ secret_at(11 + 8 * word), hash = size * PRIME64;
  for (int pair = 0; pair < WORDS; pair += 2) {
    u64 one = __shfl_sync(0xffu, keyed, pair), other = __shfl_sync(0xffu, keyed, pair + 1);
    hash += fold(one, other);
  }
  if (threadIdx.x == 0) report(avalanche(hash), checksums, total);
}
