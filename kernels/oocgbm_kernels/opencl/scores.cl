// Gradients and scores, for devices with float64. Every step repeats the CPU twin operation for operation.

#pragma OPENCL EXTENSION cl_khr_fp64 : enable

#take records.cuh: to_float
#take portable_math.cuh: portable_exp portable_log2 whole_log signed_root log_of_one_plus
#take gradients.cu: Loss regression_gradient intensity_gradient

// An item takes a row, and all its classes. `score_rows` is 1 if all rows have the same scores.
kernel void compute_gradients(int loss, double shape, global const double* class_weights, int takes_root,
                              global const double* all_scores, int score_rows, global const double* labels,
                              global const double* weights, global const u8* selected, int classes, int rows,
                              global float2* gradients) {
  FOR_GRID(row, rows) {
    global const double* scores = all_scores + (score_rows > 1 ? row : 0);
    double label = labels[row], weight = weights ? weights[row] : 1.0, top = scores[0], total = 0.0;
    if (loss == SOFTMAX) {
      for (i64 k = 1; k < classes; k++) top = fmax(top, scores[k * score_rows]);
      for (i64 k = 0; k < classes; k++) total += portable_exp(scores[k * score_rows] - top);
    }
    for (i64 k = 0; k < classes; k++) {
      double score = scores[k * score_rows], factor = weight;
      double2 value;
      if (loss == LOGISTIC) {
        bool is_positive = classes == 1 ? label > 0.0 : label == (double)k;
        double slope = is_positive ? shape : -shape, response = -slope / (1.0 + portable_exp(slope * score));
        value = (double2)(response, fabs(response) * (shape - fabs(response)));
        factor = weight * class_weights[2 * k + is_positive];
      } else if (loss == SOFTMAX) {
        double p = portable_exp(score - top) / total;
        value = (double2)(label == (double)k ? p - 1.0 : p, classes / (classes - 1.0) * p * (1.0 - p));
      } else if (loss == INTENSITY) {
        value = intensity_gradient(score, label, weight);
        factor = weight != 0.0 ? 1.0 : 0.0;
      } else {
        value = regression_gradient(loss, shape, score, takes_root ? signed_root(label) : label);
      }
      bool counts = factor != 0.0 && (!selected || selected[row]);
      value = counts ? value * factor : (double2)(0.0);
      gradients[k * rows + row] = (float2)(to_float(value.x), to_float(value.y));
    }
  }
}

static inline i64 words_of_score(double score) { return (as_ulong(score) >> 32) + (as_ulong(score) & 0xffffffffu); }

// GROUP_Y is the tree.
kernel void add_leaf_values(global const int* nodes, int rows, global const double* node_values, int node_count,
                            global double* scores, global i64* node_sums, global i64* score_sums) {
  local i64 scratch[ITEMS];
  i64 spent = 0, change = 0;
  FOR_GRID(row, rows) {
    int word = nodes[GROUP_Y * rows + row];
    double before = scores[GROUP_Y * rows + row], after = before + node_values[GROUP_Y * node_count + node_of(word)];
    scores[GROUP_Y * rows + row] = after;
    spent += (u32)word;
    change += words_of_score(after) - words_of_score(before);
  }
  add_group_sum(node_sums + GROUP_Y, -spent, scratch);
  add_group_sum(score_sums + GROUP_Y, change, scratch);
}

// GROUP_Y is the line of `scores`.
kernel void add_trees(Arenas arenas, global const i64* strips, global const Route* routes, global const int* sets,
                      global const int* roots, int rounds, global const double* node_values, global double* scores,
                      int line_rows, int first_row, int rows, global i64* score_sums) {
  local i64 scratch[ITEMS];
  scores += GROUP_Y * line_rows + first_row;
  i64 change = 0;
  FOR_GRID(row, rows) {
    double score = scores[row];
    for (int index = 0; index < rounds; index++)
      score += node_values[descend(&arenas, strips, routes, sets, row, roots[index * get_num_groups(1) + GROUP_Y])];
    change += words_of_score(score) - words_of_score(scores[row]);
    scores[row] = score;
  }
  add_group_sum(score_sums + GROUP_Y, change, scratch);
}

// The self-test checks with this that the compiler neither fuses nor approximates.
kernel void try_arithmetic(global const double* values, int count, global double* results) {
  FOR_GRID(i, count) results[i] = values[i] * values[i + 1] + sqrt(values[i]) / values[i + 1];
}
