// The maths libraries' exp and log differ between CPU and GPU in the last bit. These versions use only +, * and /, and
// repeat cpu/portable_math.py operation for operation.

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
