// Gradients and hessians of the losses. Every step repeats cpu/gradients.py operation for operation.

#include "records.cuh"

enum Loss { SQUARED, LOGISTIC, SOFTMAX };

const int EXPONENTS = 256;

// The libraries' exp differs between CPU and GPU in the last bit. This one uses only + and *.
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
  return series * __longlong_as_double(((i64)doublings + 1023) << 52);
}

// GPUs flush subnormal floats to zero and CPUs do not, so both drop them here.
__device__ float to_float(double value) { return fabs(value) < 1e-37 ? 0.0f : (float)value; }

// One thread takes a row, and all its classes.
extern "C" __global__ void compute_gradients(int loss, double sigmoid, const double* __restrict__ scores,
                                             const double* __restrict__ labels, const double* __restrict__ weights,
                                             const u8* __restrict__ selected, int classes, int rows,
                                             float2* __restrict__ gradients) {
  FOR_GRID(row, rows) {
    double label = labels[row], weight = selected && !selected[row] ? 0.0 : weights ? weights[row] : 1.0;
    if (loss == SQUARED) {
      gradients[row] = make_float2(to_float((scores[row] - label) * weight), to_float(weight));
    } else if (loss == LOGISTIC) {
      double slope = label > 0.0 ? sigmoid : -sigmoid;
      double response = -slope / (1.0 + portable_exp(slope * scores[row]));
      double size = fabs(response);
      gradients[row] = make_float2(to_float(response * weight), to_float(size * (sigmoid - size) * weight));
    } else {
      double top = scores[row], total = 0.0, factor = classes / (classes - 1.0);
      for (i64 k = 1; k < classes; k++) top = fmax(top, scores[k * rows + row]);
      for (i64 k = 0; k < classes; k++) total += portable_exp(scores[k * rows + row] - top);
      for (i64 k = 0; k < classes; k++) {
        double p = portable_exp(scores[k * rows + row] - top) / total;
        double gradient = label == (double)k ? p - 1.0 : p;
        gradients[k * rows + row] = make_float2(to_float(gradient * weight), to_float(factor * p * (1.0 - p) * weight));
      }
    }
  }
}

// Counts the exponents of one tree's (blockIdx.y) gradients and hessians. The fixed-point scales follow from them.
extern "C" __global__ void count_exponents(const uint2* __restrict__ gradients, int rows, i64* exponent_counts) {
  __shared__ int counts[2 * EXPONENTS];
  FOR_BLOCK(i, 2 * EXPONENTS) counts[i] = 0;
  __syncthreads();
  gradients += (i64)blockIdx.y * rows;
#pragma unroll 4
  FOR_GRID(row, rows) {
    uint2 bits = gradients[row];
    atomicAdd(&counts[bits.x >> 23 & 255], 1);
    atomicAdd(&counts[EXPONENTS + (bits.y >> 23 & 255)], 1);
  }
  __syncthreads();
  FOR_BLOCK(i, 2 * EXPONENTS) atomic_add(&exponent_counts[blockIdx.y * 2 * EXPONENTS + i], counts[i]);
}
