// Column summaries, sample gathers and bin packing. `../binning.py` describes the arguments.
//
// The launcher defines VALUE as the matrix's element type. Every comparison is made in double, as on the CPU.

constexpr int WARP_THREADS = 32;
constexpr int PACKED_ROW_STEP = 32;
constexpr double LEAST_ZERO = -(double)1e-35f;

__device__ long long thread_number() { return (long long)blockIdx.x * blockDim.x + threadIdx.x; }

// CuPy compiles with subnormal floats flushed to zero, which would change their bins. This conversion keeps them.
__device__ double widen(float value) {
    double wide;
    asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(value));
    return wide;
}

__device__ double widen(double value) { return value; }

// A thread takes every `lanes`-th row of one column, so that a warp reads neighbours in a row-major matrix.
// The results are [lanes, column_count], and the launcher reduces them over the lanes.
extern "C" __global__ void summarize_columns(const VALUE* __restrict__ values, long long row_stride,
                                             long long column_stride, const long long* __restrict__ columns,
                                             long long column_count, long long rows, long long first_row,
                                             long long lanes, double* minimum, double* maximum, bool* has_nan,
                                             unsigned long long* checksum) {
    const long long thread = thread_number();
    if (thread >= lanes * column_count) return;
    const VALUE* column = values + columns[thread % column_count] * column_stride;

    const double infinity = __longlong_as_double(0x7ff0000000000000LL);
    double low = infinity, high = -infinity;
    bool any_nan = false;
    unsigned long long total = 0;
#pragma unroll 4
    for (long long row = thread / column_count; row < rows; row += lanes) {
        const double value = widen(column[row * row_stride]);
        low = value < low ? value : low;
        high = value > high ? value : high;
        any_nan |= value != value;
        const unsigned long long bits = value != value ? 1ULL : (unsigned long long)__double_as_longlong(value);
        total += (bits ^ (bits >> 32)) * (unsigned long long)(2 * (first_row + row) + 1);
    }
    minimum[thread] = low;
    maximum[thread] = high;
    has_nan[thread] = any_nan;
    checksum[thread] = total;
}

// A thread copies one cell of `out`, which is [column_count, row_count].
extern "C" __global__ void gather_cells(const VALUE* __restrict__ values, long long row_stride,
                                        long long column_stride, const long long* __restrict__ columns,
                                        long long column_count, const long long* __restrict__ rows,
                                        long long row_count, VALUE* out) {
    const long long cell = thread_number();
    if (cell >= column_count * row_count) return;
    out[cell] = values[rows[cell % row_count] * row_stride + columns[cell / row_count] * column_stride];
}

// Counts the ascending `edges` that lie below `value`. The last one is +inf, and is never read.
__device__ int count_edges_below(const double* __restrict__ edges, int candidates, double value) {
    int below = 0;
    while (candidates > 1) {
        const int half = candidates / 2;
        if (edges[below + half - 1] < value) below += half;
        candidates -= half;
    }
    return below;
}

// A thread makes one slot's bins in a patch of PACKED_ROW_STEP rows of the buffer, which are whole words. A warp takes
// neighbouring slots, so that it reads neighbours in a row-major matrix. The next warps take the same slots in the next
// patches, so that their edges stay in the L1 cache.
extern "C" __global__ void pack_bins(const VALUE* __restrict__ values, long long row_stride, long long column_stride,
                                     const long long* __restrict__ columns, long long slots, long long rows,
                                     const long long* __restrict__ bits_before, const int* __restrict__ slot_bits,
                                     const int* __restrict__ nan_bins, const long long* __restrict__ edge_starts,
                                     const int* __restrict__ edge_counts, const double* __restrict__ edges,
                                     unsigned int* words, long long capacity, long long at_row, long long patches) {
    const long long warp = thread_number() / WARP_THREADS;
    const long long slot = warp / patches * WARP_THREADS + thread_number() % WARP_THREADS;
    if (slot >= slots) return;
    const long long patch_start = (at_row / PACKED_ROW_STEP + warp % patches) * PACKED_ROW_STEP;
    const long long start = max(patch_start, at_row), stop = min(patch_start + PACKED_ROW_STEP, at_row + rows);

    const VALUE* column = values + columns[slot] * column_stride;
    const double* slot_edges = edges + edge_starts[slot];
    const int bits = slot_bits[slot], nan_bin = nan_bins[slot], edge_count = edge_counts[slot];
    const long long first_bit = bits_before[slot] * capacity + start * bits;
    unsigned int* word = words + first_bit / 32;
    int shift = first_bit % 32;
    unsigned int packed = shift > 0 ? *word & ((1u << shift) - 1) : 0;
    for (long long row = start; row < stop; ++row) {
        double value = widen(column[(row - at_row) * row_stride]);
        // LEAST_ZERO itself is binned as the next double above it.
        if (value == LEAST_ZERO) value = __longlong_as_double(__double_as_longlong(value) - 1);
        const int bin = value != value ? nan_bin : count_edges_below(slot_edges, edge_count, value);
        packed |= (unsigned int)bin << shift;
        shift += bits;
        if (shift == 32) {
            *word++ = packed;
            packed = shift = 0;
        }
    }
    if (shift > 0) *word = packed;
}
