// A row's outcome is twice its rank, plus 1 if it is censored. survival_records.py explains both.

// A label that has been damaged in memory must not point beyond a table.
__device__ __forceinline__ i64 outcome_of(double label, i64 outcomes) {
  return label >= 0.0 && label < (double)outcomes ? (i64)label : 0;
}
