// Turns gradients and hessians into small whole numbers. Every step repeats cpu/quantising.py.

#include "records.cuh"

// Scales the size of `value` so that `largest` becomes `steps`, adds `draw` / 65536, and rounds down.
__device__ __forceinline__ float quantised(float value, float largest, float steps, u32 draw) {
  int whole = fminf(fabsf(value) / largest * steps + (float)draw / 65536.0f, steps);
  return value < 0.0f ? -whole : whole;
}

extern "C" __global__ void quantise(const float2* __restrict__ gradients, int rows, i64 first_row,
                                    const i64* __restrict__ row_numbers, float largest_gradient, float largest_hessian,
                                    float gradient_steps, float hessian_steps, u64 key, float2* __restrict__ target) {
#pragma unroll 4
  FOR_GRID(row, rows) {
    float2 value = gradients[row];
    u32 draws = key ? hash_row(key, row_numbers ? row_numbers[row] : first_row + row) >> 32 : 0x80008000u;
    bool is_dropped = __float_as_uint(value.y) == DROPPED_HESSIAN;
    target[row] = make_float2(quantised(value.x, largest_gradient, gradient_steps, draws >> 16),
                              is_dropped ? value.y : quantised(value.y, largest_hessian, hessian_steps, draws & 65535));
  }
}
