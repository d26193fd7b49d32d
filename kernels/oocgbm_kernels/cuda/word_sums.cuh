// The word sum of a line of row state is the sum of its 32-bit words, as unsigned numbers. The self-check keeps one for
// each line. A kernel that passes over a line anyway adds what it writes and subtracts what it replaces, so that the
// check costs no traffic.

__device__ __forceinline__ i64 words_of(float2 value) {
  return (i64)__float_as_uint(value.x) + __float_as_uint(value.y);
}

__device__ __forceinline__ i64 words_of(double value) {
  return (i64)(u32)__double2loint(value) + (u32)__double2hiint(value);
}

// `python scripts/benchmark.py checkpoints` times the check against kernels that are compiled without it.
__device__ __forceinline__ void add_to_word_sum(i64* sum, i64 words) {
#ifndef WITHOUT_WORD_SUMS
  add_block_sum(sum, words);
#endif
}
