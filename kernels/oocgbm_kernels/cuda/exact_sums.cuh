// Sums of doubles that are never rounded, and so do not depend on their order. metric_records.py explains the limbs.

const int LIMB_BITS = 32, UNIT_BITS = 1098;
const int NANS = 67, INFINITIES = 68, LIMBS = 70;

// One thread's part of the sum at `limbs`. Most addends start in the same limb as the first, and so stay in registers.
struct ExactSum {
  i64* limbs;
  int home = -1;
  i64 low = 0, middle = 0, high = 0;

  __device__ void add(double value) {
    const int FRACTION_BITS = 52, NOT_FINITE = 2047, SMALLEST_POWER = 1074;
    i64 bits = __double_as_longlong(value), fraction = bits & ((1ll << FRACTION_BITS) - 1);
    int exponent = bits >> FRACTION_BITS & NOT_FINITE;
    if (exponent == NOT_FINITE) return atomic_add(limbs + (fraction ? NANS : INFINITIES + (bits < 0)), 1);
    if (value == 0.0) return;
    u64 mantissa = fraction | (i64)(exponent > 0) << FRACTION_BITS;
    int place = max(exponent - 1, 0) + UNIT_BITS - SMALLEST_POWER;
    int limb = place / LIMB_BITS, shift = place % LIMB_BITS;
    u64 above = mantissa >> (LIMB_BITS - shift);
    i64 sign = bits < 0 ? -1 : 1;
    i64 digits[3] = {sign * (u32)(mantissa << shift), sign * (u32)above, sign * (i64)(above >> LIMB_BITS)};
    if (home < 0) home = limb;
    if (limb != home) return add_to_limbs(limb, digits[0], digits[1], digits[2]);
    low += digits[0], middle += digits[1], high += digits[2];
  }

  // Every thread of a warp must call this, once it has added its last value.
  __device__ void flush() {
    int first_home = __shfl_sync(WHOLE_WARP, home, 0);
    bool joins = home == first_home;
    if (!joins) flush_alone();
    i64 lows = warp_sum(joins ? low : 0), middles = warp_sum(joins ? middle : 0), highs = warp_sum(joins ? high : 0);
    if (threadIdx.x % WARP == 0 && home >= 0) add_to_limbs(home, lows, middles, highs);
  }

  // This takes the place of `flush` for a thread that has a sum to itself.
  __device__ void flush_alone() {
    if (home >= 0) add_to_limbs(home, low, middle, high);
  }

  __device__ void add_to_limbs(int limb, i64 first, i64 second, i64 third) {
    atomic_add(limbs + limb, first);
    atomic_add(limbs + limb + 1, second);
    atomic_add(limbs + limb + 2, third);
  }
};
