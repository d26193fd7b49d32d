// The tables of finished trees, and the side of a split that a value takes. forest_records.py declares the same layouts
// and explains the fields, and cpu/sides.py is the twin.

#include "records.cuh"

typedef unsigned short u16;

const double ZERO_BAND = (double)1e-35f;
enum Rule { THRESHOLD_RULE, ZERO_RULE, CATEGORY_RULE };

struct __align__(16) TreeSplit {
  double threshold;
  float largest;
  u32 column;
  int left, right, missing;
  u16 rule, zero;
};

struct Forest {
  const TreeSplit* splits;
  const int* roots;
  const i64* first_splits;
  const double* leaf_values;
  const i64* set_starts;
  const u32* set_words;
};

// Returns the child that `value` goes to: a split, or ~leaf.
__device__ __forceinline__ int child_for(const Forest& forest, const TreeSplit& split, double value) {
  if (split.rule == CATEGORY_RULE) {
    const i64* words = forest.set_starts + (int)split.threshold;
    if (!(value > -1.0 && value < (double)(32 * (words[1] - words[0])))) return split.right;
    i64 code = (i64)value;
    return forest.set_words[words[0] + (code >> 5)] >> (code & 31) & 1 ? split.left : split.right;
  }
  if (!(value <= (double)split.largest) || (split.rule == ZERO_RULE && fabs(value - split.zero) <= ZERO_BAND))
    return split.missing;
  return value > split.threshold ? split.right : split.left;
}
