// What the metrics that sort scores share. metric_records.py explains keys.

const i64 LARGEST_KEY = 0x7fffffffffffffffll;

__device__ __forceinline__ i64 key_of(double score) {
  i64 bits = __double_as_longlong(score == 0.0 ? 0.0 : score);
  return score == score ? bits ^ (bits >> 63 & LARGEST_KEY) : LARGEST_KEY;
}

// Adds `one * other` to four `digits` of 32 bits, each of which may overflow into its upper half.
__device__ __forceinline__ void add_product(i64* digits, u64 one, u64 other) {
  u64 low = one * other, high = __umul64hi(one, other);
  digits[0] += (u32)low, digits[1] += low >> 32, digits[2] += (u32)high, digits[3] += high >> 32;
}
