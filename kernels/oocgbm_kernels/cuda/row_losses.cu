// The loss of each row, for the metrics that are sums over rows. Each step is the same as in cpu/row_losses.py.

#include "records.cuh"
#include "exact_sums.cuh"
#include "portable_math.cuh"
#include "score_batch.cuh"

enum Output { IDENTITY, EXPONENTIAL, SIGMOID, SOFTMAX, SOFTPLUS, SIGNED_SQUARE };

enum RowLoss {
  ONE, IS_NEGATIVE, IS_POSITIVE, LABEL, LABEL_SPREAD, SQUARED_ERROR, ABSOLUTE_ERROR, RELATIVE_ERROR, HUBER, FAIR,
  QUANTILE, POISSON, GAMMA, GAMMA_DEVIANCE, TWEEDIE, BINARY_LOGLOSS, BINARY_ERROR, CROSS_ENTROPY, KULLBACK_LEIBLER,
  MULTI_LOGLOSS, MULTI_ERROR, EVENT_SCORE, ROWS, INTENSITY
};

const double EPSILON = 1e-15f, LARGEST_LOG_LOSS = 34.538776394910684f, LEAST_RATE = 1e-10f;
const double LEAST_PROBABILITY = 1e-12, DEVIANCE_OFFSET = 1e-9, SMALLEST_DOUBLE = 5e-324;

// Unlike fmax, this keeps a NaN.
__device__ double at_least(double value, double floor) { return value < floor ? floor : value; }

__device__ double negative_log(double probability) {
  return probability > EPSILON ? -whole_log(probability) : LARGEST_LOG_LOSS;
}

// The predictions for one row.
struct Predictions {
  const ScoreBatch& batch;
  int row, output;
  double slope, top = 0.0, total = 0.0;

  __device__ Predictions(const ScoreBatch& batch, int row, int output, double slope)
      : batch(batch), row(row), output(output), slope(slope) {
    if (output != SOFTMAX) return;
    top = batch.score(row);
    for (int k = 1; k < batch.classes; k++) top = at_least(top, batch.score(row, k));
    for (int k = 0; k < batch.classes; k++) total += whole_exp(batch.score(row, k) - top);
  }

  __device__ double of(int k) const {
    double score = batch.score(row, k);
    switch (output) {
      case EXPONENTIAL: return whole_exp(score);
      case SIGMOID: return 1.0 / (1.0 + whole_exp(-slope * score));
      case SOFTMAX: return whole_exp(score - top) / total;
      case SOFTPLUS: return log_of_one_plus(whole_exp(score));
      case SIGNED_SQUARE: return score * fabs(score);
      default: return score;
    }
  }
};

__device__ double cross_entropy(double prediction, double label) {
  double of_positive = -label * whole_log(at_least(prediction, LEAST_PROBABILITY));
  // LightGBM takes this complement in single precision.
  return of_positive - (double)(float)(1.0 - label) * whole_log(at_least(1.0 - prediction, LEAST_PROBABILITY));
}

__device__ double entropy_term(double share) { return share * whole_log(at_least(share, SMALLEST_DOUBLE)); }

__device__ double loss_of_one_score(int loss, double shape, double prediction, double label) {
  double error = fabs(prediction - label);
  switch (loss) {
    case SQUARED_ERROR: return error * error;
    case ABSOLUTE_ERROR: return error;
    case RELATIVE_ERROR: return error / at_least(fabs(label), 1.0);
    case HUBER: {
      double slope = error > shape ? shape : error;
      return slope * (error - 0.5 * slope);
    }
    case FAIR: return shape * error - shape * shape * log_of_one_plus(error / shape);
    case QUANTILE: return (shape - (label - prediction < 0.0)) * (label - prediction);
    case POISSON: return at_least(prediction, LEAST_RATE) - label * whole_log(at_least(prediction, LEAST_RATE));
    case GAMMA: return label * (1.0 / prediction) - whole_log(at_least(1.0 / prediction, 0.0));
    case GAMMA_DEVIANCE: {
      double ratio = label / (prediction + DEVIANCE_OFFSET);
      return 2.0 * (ratio - whole_log(at_least(ratio, 0.0)) - 1.0);
    }
    case TWEEDIE: {
      double log_rate = whole_log(at_least(prediction, LEAST_RATE));
      return whole_exp((2.0 - shape) * log_rate) / (2.0 - shape) -
             label * whole_exp((1.0 - shape) * log_rate) / (1.0 - shape);
    }
    case BINARY_LOGLOSS: return negative_log(label <= 0.0 ? 1.0 - prediction : prediction);
    case BINARY_ERROR: return (prediction <= 0.5) == (label > 0.0);
    case CROSS_ENTROPY: return cross_entropy(prediction, label);
    default: return cross_entropy(prediction, label) + entropy_term(label) + entropy_term(1.0 - label);
  }
}

__device__ double loss_of_row(const ScoreBatch& batch, int row, int loss, double shape, int output, double slope) {
  double label = batch.labels[row];
  switch (loss) {
    case ONE:
    case ROWS: return 1.0;
    case IS_NEGATIVE: return !(label > 0.0);
    case IS_POSITIVE: return label > 0.0;
    case LABEL: return label;
    case LABEL_SPREAD: return (label - shape) * (label - shape);
  }
  Predictions predictions(batch, row, output, slope);
  if (loss < MULTI_LOGLOSS) return loss_of_one_score(loss, shape, predictions.of(0), label);
  if (loss == EVENT_SCORE) return ((i64)label & 1) ? 0.0 : -at_least(-at_least(predictions.of(0), -shape), -shape);
  if (loss == INTENSITY) {
    double rate = shape == 1.0 ? log_of_one_plus(whole_exp(predictions.of(0))) : predictions.of(0);
    return cross_entropy(1.0 - whole_exp(-(batch.weights ? rate * batch.weights[row] : rate)), label);
  }
  // A label that has been damaged in memory must not point beyond the scores.
  double of_true_class = predictions.of(min(max((int)label, 0), batch.classes - 1));
  if (loss == MULTI_LOGLOSS) return negative_log(of_true_class);
  int rank = 0;
  for (int k = 0; k < batch.classes; k++) rank += predictions.of(k) >= of_true_class;
  return rank > shape;
}

extern "C" __global__ void sum_losses(ScoreBatch batch, int loss, double shape, int output, double slope, i64* sums,
                                      int line) {
  __shared__ i64 limbs[LIMBS];
  FOR_BLOCK(limb, LIMBS) limbs[limb] = 0;
  __syncthreads();
  ExactSum sum = {limbs};
  FOR_GRID(row, batch.rows) {
    if (!batch.has(row)) continue;
    double value = loss_of_row(batch, row, loss, shape, output, slope);
    sum.add(batch.weights && loss < ROWS ? value * batch.weights[row] : value);
  }
  sum.flush();
  __syncthreads();
  FOR_BLOCK(limb, LIMBS) atomic_add(sums + line * LIMBS + limb, limbs[limb]);
}
