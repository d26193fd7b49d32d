// The rows that a metric evaluates. metric_kernels.py packs a `ScoreBatch` of metric_records.py into this form.

struct ScoreBatch {
  const double *scores, *labels, *weights;
  const u8* selected;
  i64 class_step;
  double divisor;
  int classes, rows;

  __device__ bool has(int row) const { return !selected || selected[row]; }

  __device__ double score(int row, int k = 0) const {
    double value = scores[k * class_step + row];
    return divisor == 1.0 ? value : value / divisor;
  }
};
