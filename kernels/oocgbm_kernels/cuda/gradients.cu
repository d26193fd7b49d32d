// Gradients and hessians of the losses. Every step repeats cpu/gradients.py operation for operation.

#include "portable_math.cuh"
#include "records.cuh"
#include "word_sums.cuh"

enum Loss {
  SQUARED, LOGISTIC, SOFTMAX, ABSOLUTE, HUBER, FAIR, QUANTILE, RELATIVE, POISSON, GAMMA, TWEEDIE, CROSS_ENTROPY,
  INTENSITY
};

const int EXPONENTS = 256;

// Returns the gradient and hessian of a loss with one score, for a row that weighs 1.
__device__ double2 regression_gradient(int loss, double shape, double score, double label) {
  double error = score - label, sign = (error > 0.0) - (error < 0.0);
  switch (loss) {
    case ABSOLUTE:
      return {sign, 1.0};
    case HUBER:
      return {fabs(error) <= shape ? error : sign * shape, 1.0};
    case FAIR: {
      double damping = shape / (fabs(error) + shape);
      return {error * damping, damping * damping};
    }
    case QUANTILE:
      return {error >= 0.0 ? 1.0 - shape : -shape, 1.0};
    case RELATIVE:
      return {sign / fmax(fabs(label), 1.0), 1.0};
    case POISSON:
      return {portable_exp(score) - label, portable_exp(score + shape)};
    case GAMMA: {
      double ratio = label * portable_exp(-score);
      return {1.0 - ratio, ratio};
    }
    case TWEEDIE: {
      double observed = label * portable_exp((1.0 - shape) * score), expected = portable_exp((2.0 - shape) * score);
      return {expected - observed, (2.0 - shape) * expected - (1.0 - shape) * observed};
    }
    case CROSS_ENTROPY: {
      double rarer = 1.0 / (1.0 + portable_exp(fabs(score)));
      return {score >= 0.0 ? (1.0 - label) - rarer : rarer - label, rarer * (1.0 - rarer)};
    }
  }
  return {error, 1.0};
}

// Returns the derivatives of the cross entropy of the chance 1 - exp(-exposure * softplus(score)).
__device__ double2 intensity_gradient(double score, double label, double exposure) {
  double small = portable_exp(-fabs(score)), rarer = small / (1.0 + small);
  double slope = score >= 0.0 ? 1.0 - rarer : rarer, rest = score >= 0.0 ? rarer : 1.0 - rarer;
  double rate = fmax(score, 0.0) + log_of_one_plus(small), events = exposure * rate, miss = portable_exp(-events);
  double per_hit = events < 1e-3 ? 1.0 + events * (0.5 + events / 12.0) : events / (1.0 - miss);
  double pull = slope / rate * per_hit;
  double hessian = exposure * slope * rest + label * pull * (miss * pull - rest);
  return {exposure * slope - label * pull, fmax(hessian, 0.0)};
}

// One thread takes a row, and all its classes. `score_rows` is 1 if all rows have the same scores.
extern "C" __global__ void compute_gradients(int loss, double shape, const double* __restrict__ class_weights,
                                             int takes_root, const double* __restrict__ all_scores, int score_rows,
                                             const double* __restrict__ labels, const double* __restrict__ weights,
                                             const u8* __restrict__ selected, int classes, int rows,
                                             float2* gradients, i64* gradient_sums) {
  i64 written = 0;
  FOR_GRID(row, rows) {
    double label = labels[row], weight = weights ? weights[row] : 1.0;
    const double* scores = all_scores + (score_rows > 1 ? row : 0);
    auto store = [&](i64 k, double gradient, double hessian, double factor) {
      bool counts = factor != 0.0 && (!selected || selected[row]);
      float2 value = counts ? make_float2(to_float(gradient * factor), to_float(hessian * factor))
                            : make_float2(0.0f, 0.0f);
      gradients[k * rows + row] = value;
      written += words_of(value);
    };
    if (loss == LOGISTIC) {
      for (i64 k = 0; k < classes; k++) {
        bool is_positive = classes == 1 ? label > 0.0 : label == (double)k;
        double slope = is_positive ? shape : -shape;
        double response = -slope / (1.0 + portable_exp(slope * scores[k * score_rows]));
        store(k, response, fabs(response) * (shape - fabs(response)), weight * class_weights[2 * k + is_positive]);
      }
    } else if (loss == SOFTMAX) {
      double top = scores[0], total = 0.0, factor = classes / (classes - 1.0);
      for (i64 k = 1; k < classes; k++) top = fmax(top, scores[k * score_rows]);
      for (i64 k = 0; k < classes; k++) total += portable_exp(scores[k * score_rows] - top);
      for (i64 k = 0; k < classes; k++) {
        double p = portable_exp(scores[k * score_rows] - top) / total;
        store(k, label == (double)k ? p - 1.0 : p, factor * p * (1.0 - p), weight);
      }
    } else if (loss == INTENSITY) {
      double2 value = intensity_gradient(scores[0], label, weight);
      store(0, value.x, value.y, weight != 0.0 ? 1.0 : 0.0);
    } else {
      double2 value = regression_gradient(loss, shape, scores[0], takes_root ? signed_root(label) : label);
      store(0, value.x, value.y, weight);
    }
  }
  // A thread cannot keep a word sum for each class. So it reads the later classes back to get theirs, and credits the
  // rest of `written` to the first class. A value that has changed meanwhile then shows in the first class's sum.
  for (i64 k = 1; k < classes; k++) {
    i64 class_words = 0;
    FOR_GRID(row, rows) class_words += words_of(gradients[k * rows + row]);
    add_to_word_sum(gradient_sums + k, class_words);
    written -= class_words;
  }
  add_to_word_sum(gradient_sums, written);
}

// Counts the exponents of one tree's (blockIdx.y) gradients and hessians, and finds the largest size of each. The
// fixed-point scales follow from them.
extern "C" __global__ void count_exponents(const uint2* __restrict__ gradients, int rows, i64* exponent_counts) {
  const int LINE = EXPONENTS + 1;
  __shared__ u32 counts[2 * LINE];
  FOR_BLOCK(i, 2 * LINE) counts[i] = 0;
  __syncthreads();
  gradients += (i64)blockIdx.y * rows;
  u32 largest_gradient = 0, largest_hessian = 0;
#pragma unroll 4
  FOR_GRID(row, rows) {
    uint2 bits = gradients[row];
    u32 gradient = bits.x & 0x7fffffffu, hessian = bits.y & 0x7fffffffu;
    atomicAdd(&counts[gradient >> 23], 1);
    atomicAdd(&counts[LINE + (hessian >> 23)], 1);
    largest_gradient = max(largest_gradient, gradient), largest_hessian = max(largest_hessian, hessian);
  }
  atomicMax(&counts[EXPONENTS], largest_gradient);
  atomicMax(&counts[LINE + EXPONENTS], largest_hessian);
  __syncthreads();
  FOR_BLOCK(i, 2 * LINE) {
    i64* target = &exponent_counts[blockIdx.y * 2 * LINE + i];
    if (i % LINE == EXPONENTS) atomicMax(target, (i64)counts[i]);
    else atomic_add(target, counts[i]);
  }
}
