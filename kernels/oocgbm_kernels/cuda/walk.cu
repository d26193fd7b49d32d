// Takes rows down finished trees. VALUE is the type of a cell: float, double, or u16 for bins.
//
// A thread has one row. It walks a few trees at once, so that their loads overlap, and adds their outputs in order.
// Narrow rows are first copied to shared memory, where each lane of a warp has a bank to itself.

#include "forest.cuh"

const int ROWS_PER_BLOCK = 128, TREES_AT_ONCE = 4;
const u32 COLUMN_MASK = (1u << 30) - 1, NAN_GOES_LEFT = 1u << 30, NEEDS_SPLIT = 1u << 31;

// A split in one load, for the plain comparison of a float or a bin. Any other has NEEDS_SPLIT in its `column`.
// A float's `test` is the threshold, rounded down. A bin goes right if it is above the low half and not the high half.
struct __align__(16) QuickSplit {
  u32 test, column;
  int left, right;
};

__device__ __forceinline__ bool goes_right(const QuickSplit& split, float value) {
  return value > __uint_as_float(split.test) || (value != value && !(split.column & NAN_GOES_LEFT));
}

__device__ __forceinline__ bool goes_right(const QuickSplit& split, u16 bin) {
  return bin > (split.test & 0xffff) && bin <= split.test >> 16;
}

// Every split of doubles has NEEDS_SPLIT.
__device__ __forceinline__ bool goes_right(const QuickSplit&, double) { return false; }

// `row` is the row's first cell, and `result` its score or leaf in the first line.
template <typename Step>
__device__ __forceinline__ void walk_row(const Forest& forest, const QuickSplit* __restrict__ quick, const VALUE* row,
                                         Step column_step, int first_tree, int stop_tree, int classes, void* result,
                                         i64 line_step) {
  // A walker that has reached its leaf looks at this split instead, which saves a branch around the loads.
  int idle = forest.first_splits[first_tree], stride = max(classes, 1);
  for (int first = first_tree; first < min(first_tree + stride, stop_tree); first++) {
    double* place = (double*)result + first % stride * line_step;
    double score = classes ? *place : 0.0;
    for (int tree = first; tree < stop_tree; tree += TREES_AT_ONCE * stride) {
      int nodes[TREES_AT_ONCE], all = -1;
#pragma unroll
      for (int i = 0; i < TREES_AT_ONCE; i++) {
        nodes[i] = tree + i * stride < stop_tree ? forest.roots[tree + i * stride] : -1;
        all &= nodes[i];
      }
      while (all >= 0) {
        QuickSplit splits[TREES_AT_ONCE];
        VALUE values[TREES_AT_ONCE];
#pragma unroll
        for (int i = 0; i < TREES_AT_ONCE; i++) splits[i] = quick[nodes[i] < 0 ? idle : nodes[i]];
#pragma unroll
        for (int i = 0; i < TREES_AT_ONCE; i++) values[i] = row[(splits[i].column & COLUMN_MASK) * column_step];
        all = -1;
#pragma unroll
        for (int i = 0; i < TREES_AT_ONCE; i++) {
          int child = goes_right(splits[i], values[i]) ? splits[i].right : splits[i].left;
          if (splits[i].column & NEEDS_SPLIT && nodes[i] >= 0) {
            TreeSplit split = forest.splits[nodes[i]];
            child = child_for(forest, split, (double)values[i]);
          }
          nodes[i] = nodes[i] < 0 ? nodes[i] : child;
          all &= nodes[i];
        }
      }
#pragma unroll
      for (int i = 0; i < TREES_AT_ONCE; i++) {
        int own = tree + i * stride;
        if (own >= stop_tree) break;
        if (classes)
          score += forest.leaf_values[~nodes[i]];
        else
          ((int*)result)[own * line_step] = ~nodes[i] - (int)forest.first_splits[own] - own;
      }
    }
    if (classes) *place = score;
  }
}

// With no `classes`, `raw` gets leaves. `tile_columns` is how many columns go to shared memory: all, or none.
extern "C" __global__ void __launch_bounds__(ROWS_PER_BLOCK)
    walk_trees(Forest forest, const QuickSplit* __restrict__ quick, const VALUE* __restrict__ cells, i64 row_step,
               i64 column_step, int tile_columns, int first_row, int stop_row, int first_tree, int stop_tree,
               int classes, char* raw, i64 line_step, i64 raw_row_bytes, const double* has_stopped) {
  extern __shared__ double tile[];
  int row = first_row + blockIdx.x * ROWS_PER_BLOCK + threadIdx.x;
  if (row >= stop_row || (has_stopped && has_stopped[row] != 0.0)) return;
  cells += row * row_step;
  raw += row * raw_row_bytes;
  if (!tile_columns) return walk_row(forest, quick, cells, column_step, first_tree, stop_tree, classes, raw, line_step);

  // Two bins share a bank's word, so they belong to different warps.
  int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
  VALUE* own = (VALUE*)tile + (sizeof(VALUE) == 2 ? warp / 2 * 2 * WARP + 2 * lane + warp % 2 : threadIdx.x);
#pragma unroll 8
  for (int column = 0; column < tile_columns; column++) own[column * ROWS_PER_BLOCK] = cells[column * column_step];
  walk_row(forest, quick, own, ROWS_PER_BLOCK, first_tree, stop_tree, classes, raw, line_step);
}

extern "C" __global__ void mark_stopped(const double* scores, i64 line_step, int classes, int rows, double margin,
                                        double* has_stopped) {
  FOR_GRID(row, rows) {
    double best = fabs(scores[row]), second = -best;
    if (classes > 1) best = scores[row], second = -__longlong_as_double(0x7ffll << 52);
    for (int line = 1; line < classes; line++) {
      double score = scores[line * line_step + row];
      second = fmax(second, fmin(best, score));
      best = fmax(best, score);
    }
    if (best - second > margin) has_stopped[row] = 1.0;
  }
}
