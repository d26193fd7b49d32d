// Computes SHAP values, with the operations of cpu/contributions.py in the same order. That file explains the method.
// VALUE is the type of a cell: float, double, or u16 for bins.
//
// A thread has one row, and all take the same steps, so every access is coalesced and nothing needs an atomic.

#include "forest.cuh"

enum State { FAILED, FAILS, PASSES };

struct ShapStep {
  i64 split, line, above, earlier;
  double passed, share[2], value[2];
};

struct Shap {
  const ShapStep* steps;
  const i64 *first_points, *point_counts;
  const double* rules;
};

// What a row has for each of a split's two branches.
template <typename T>
struct __align__(2 * sizeof(T)) Pair {
  T left, right;
};

// One row's pairs in a table of [splits + 1, rows]. The first line holds the branch -1, which leads to the root.
template <typename T>
struct Branches {
  Pair<T>* first;
  i64 rows;
  __device__ Pair<T>& of_split(i64 step) const { return first[(step + 1) * rows]; }
  __device__ T& operator[](i64 branch) const { return ((T*)&of_split(branch >> 1))[branch & 1]; }
};

__device__ __forceinline__ double choose(u8 state, double failed, double fails, double passes) {
  return state == PASSES ? passes : state == FAILS ? fails : failed;
}

__device__ __forceinline__ double factor_of(const ShapStep& step, int side, u8 state, double t) {
  double share = step.share[side], value = step.value[side];
  double scale = value / (step.passed * (1 - t) + t), others = step.passed * share * (1 - t);
  return choose(state, share * value, others * scale, (others + t) * scale);
}

__device__ __forceinline__ double weight_of(double z, double t) { return (1 - z) / (z * (1 - t) + t); }

// `scratch` has the products and then the states, each for `most_leaves` lines of this launch's rows.
extern "C" __global__ void explain_rows(Forest forest, Shap shap, const VALUE* __restrict__ cells, i64 row_step,
                                        i64 column_step, int first_row, int stop_row, int first_tree, int stop_tree,
                                        double* lines, i64 line_step, Pair<double>* scratch, int most_leaves) {
  i64 place = blockIdx.x * blockDim.x + threadIdx.x, rows = stop_row - first_row;
  if (place >= rows) return;
  cells += (first_row + place) * row_step;
  lines += first_row + place;
  Branches<double> products = {scratch + place, rows};
  Branches<u8> states = {(Pair<u8>*)(scratch + most_leaves * rows) + place, rows};
  states[-1] = PASSES;

  for (int tree = first_tree; tree < stop_tree; tree++) {
    const ShapStep* steps = shap.steps + forest.first_splits[tree];
    int count = forest.first_splits[tree + 1] - forest.first_splits[tree];
    for (int k = 0; k < count; k++) {
      TreeSplit split = forest.splits[steps[k].split];
      int goes_left = child_for(forest, split, (double)cells[split.column * column_step]) == split.left;
      int has_passed = states[steps[k].earlier] == PASSES;
      states.of_split(k) = {(u8)(has_passed * (FAILS + goes_left)), (u8)(has_passed * (PASSES - goes_left))};
    }

    for (int point = 0; point < shap.point_counts[tree]; point++) {
      const double* rule = shap.rules + 2 * (shap.first_points[tree] + point);
      double t = rule[0], of_failing = -1 / (1 - t);
      products[-1] = rule[1];
      for (int k = 0; k < count; k++) {
        ShapStep step = steps[k];
        Pair<u8> state = states.of_split(k);
        double above = products[step.above];
        products.of_split(k) = {above * factor_of(step, 0, state.left, t), above * factor_of(step, 1, state.right, t)};
      }
      for (int k = count - 1; k >= 0; k--) {
        ShapStep step = steps[k];
        Pair<u8> state = states.of_split(k);
        Pair<double> below = products.of_split(k);
        double sum = lines[step.line * line_step], before = weight_of(step.passed, t), fails = of_failing - before;
        double credit = below.left * choose(state.left, 0.0, fails, weight_of(step.passed * step.share[0], t) - before);
        credit += below.right * choose(state.right, 0.0, fails, weight_of(step.passed * step.share[1], t) - before);
        lines[step.line * line_step] = sum + credit;
        products[step.above] = below.left + below.right;
      }
    }
  }
}
