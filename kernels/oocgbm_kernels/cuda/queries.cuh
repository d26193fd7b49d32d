// What the kernels on ranking queries share. A block is one warp, which works on one query.

const int MOST_RANKED_ROWS = 4096;

// Returns the discounted gain of the `top` highest labels.
__device__ double ideal_gain(const double* labels, int rows, int top, const double* gains, const double* discounts) {
  double total = 0.0;
  for (int rank = 0, previous = 0x7fffffff; rank < top;) {
    int grade = -1, count = 0;
    FOR_BLOCK(row, rows) if (labels[row] < previous) grade = max(grade, (int)labels[row]);
    for (int distance = WARP / 2; distance > 0; distance /= 2)
      grade = max(grade, __shfl_xor_sync(WHOLE_WARP, grade, distance));
    if (grade < 0) break;
    FOR_BLOCK(row, rows) count += labels[row] == grade;
    for (int stop = min(rank + (int)warp_sum(count), top); rank < stop; rank++) total += gains[grade] * discounts[rank];
    previous = grade;
  }
  return total;
}

// Fills `order` with the query's rows, by descending score and then by row number.
template <typename ScoreOf>
__device__ void order_rows(ScoreOf score_of, int rows, short* order) {
  // A NaN score makes the second loop leave some rank unfilled, which must still hold a valid row.
  FOR_BLOCK(row, rows) order[row] = 0;
  __syncwarp();
  FOR_BLOCK(row, rows) {
    double score = score_of(row);
    int rank = 0;
    for (int other = 0; other < rows; other++) {
      double rival = score_of(other);
      rank += other < row ? rival >= score : rival > score;
    }
    order[rank] = row;
  }
  __syncwarp();
}
