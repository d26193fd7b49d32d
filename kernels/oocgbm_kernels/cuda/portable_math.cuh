// The maths libraries' exp and log differ between CPU and GPU in the last bit. These versions use only +, *, / and
// the square root, and repeat cpu/portable_math.py operation for operation.

__device__ double portable_exp(double x) {
  x = fmin(fmax(x, -700.0), 700.0);
  double doublings = floor(x * 1.4426950408889634 + 0.5);
  double rest = (x - doublings * 0.693145751953125) - doublings * 1.4286068203094173e-06;
  double series = 1.0 / 479001600.0;
  series = series * rest + 1.0 / 39916800.0;
  series = series * rest + 1.0 / 3628800.0;
  series = series * rest + 1.0 / 362880.0;
  series = series * rest + 1.0 / 40320.0;
  series = series * rest + 1.0 / 5040.0;
  series = series * rest + 1.0 / 720.0;
  series = series * rest + 1.0 / 120.0;
  series = series * rest + 1.0 / 24.0;
  series = series * rest + 1.0 / 6.0;
  series = series * rest + 0.5;
  series = series * rest + 1.0;
  series = series * rest + 1.0;
  return series * __longlong_as_double(((long long)doublings + 1023) << 52);
}

__device__ double portable_log2(double x) {
  int exponent;
  double fraction = frexp(x, &exponent);
  if (fraction < 0.7071067811865476) fraction *= 2.0, exponent--;
  double ratio = (fraction - 1.0) / (fraction + 1.0), series = 0.0;
  for (int odd = 23; odd > 0; odd -= 2) series = series * (ratio * ratio) + 1.0 / odd;
  return exponent + 2.8853900817779268 * ratio * series;
}

// Returns exp(x) for any x. It is infinite above 700, and 0 below -700.
__device__ double whole_exp(double x) {
  return x > 700.0 ? __longlong_as_double(0x7ffll << 52) : x < -700.0 ? 0.0 : x == x ? portable_exp(x) : x;
}

// Returns the natural logarithm of any x that is not negative.
__device__ double whole_log(double x) {
  const double infinite = __longlong_as_double(0x7ffll << 52);
  return x == 0.0 ? -infinite : x < infinite ? 0.6931471805599453 * portable_log2(x) : x;
}

__device__ double signed_root(double x) { return x >= 0.0 ? sqrt(x) : -sqrt(-x); }

// The factor makes up for the rounding of 1 + x.
__device__ double log_of_one_plus(double x) {
  double sum = 1.0 + x;
  return sum == 1.0 ? x : x > 1e16 ? whole_log(x) : whole_log(sum) * (x / (sum - 1.0));
}
