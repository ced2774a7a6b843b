// Row-wise kernels: sums, softmax, layer norm and cross-entropy. They compute only the live rows.
#pragma once
#include "basics.hpp"

// Sums `term(i)` for i < length. Blocks are summed in float32 and their totals in double, to limit rounding.
template <typename Term>
INLINE float sum_of(long length, Term term) {
  double total = 0;
  for (long start = 0; start < length; start += 512) {
    const long end = smaller(length, start + 512);
    float run = 0;
#pragma omp simd reduction(+ : run)
    for (long i = start; i < end; ++i) run += term(i);
    total += run;
  }
  return total;
}

INLINE float max_of(long length, const float* x) {
  float largest = -__builtin_inff();
#pragma omp simd reduction(max : largest)
  for (long i = 0; i < length; ++i) largest = x[i] > largest ? x[i] : largest;
  return largest;
}

// out[i] = the sum of term(r, i) over the live rows r. Summing in blocks of rows limits rounding.
template <typename T, typename Term>
INLINE void sum_columns(const LiveRows& rows, long length, T* out, Term term) {
  constexpr long WIDTH = 512, GRAIN = 64;
  parallel(rows.count * length, ceil_div(length, GRAIN), [=, &rows](long begin, long end) {
    for (long first = begin * GRAIN, last = smaller(length, end * GRAIN); first < last; first += WIDTH) {
      const long width = smaller(WIDTH, last - first);
      float total[WIDTH], run[WIDTH];
      memset(total, 0, width * 4);
      for (long start = 0; start < rows.count; start += 128) {
        memset(run, 0, width * 4);
        for (long n = start; n < smaller(rows.count, start + 128); ++n)
          for_each(width, [&, r = rows[n]](long i) { run[i] += term(r, first + i); });
        for_each(width, [&](long i) { total[i] += run[i]; });
      }
      for_each(width, [&](long i) { store(out + first + i, total[i]); });
    }
  });
}

template <typename T>
INLINE float widen(T value) {
  return value;
}

// Sums the middle one of three axes. The mask has a byte for each of the first axis if the last has length 1,
// and otherwise one for each of the first two.
template <typename T, typename Result>
OUTLINED void sum(long outer, long length, long inner, const T* x, Result* out, Mask mask) {
  if (inner == 1)
    return for_each_row(mask, outer, length, [=](long r) {
      store(out + r, sum_of(length, [&](long i) { return widen(x[r * length + i]); }));
    });
  for_each_row(nullptr, outer, length * inner, [=](long o) {
    const T* const rows = x + o * length * inner;
    sum_columns(LiveRows(from_row(mask, o * length), length), inner, out + o * inner,
                [=](long r, long i) { return widen(rows[r * inner + i]); });
  });
}

// With `is_safe`, a fully masked row gives zeros instead of NaN.
OUTLINED void softmax(long rows, long length, const float* x, float* out, Mask mask, bool is_safe = false) {
  for_each_row(mask, rows, 2 * length, [=](long r) {
    const long at = r * length;
    float largest = max_of(length, x + at);
    if (is_safe && largest == -__builtin_inff()) largest = 0;
    const float total = sum_of(length, [&](long i) { return out[at + i] = exponential(x[at + i] - largest); });
    const float factor = is_safe && total == 0 ? 0.f : 1.f / total;
    for_each(length, [&](long i) { out[at + i] *= factor; });
  });
}

INLINE void safe_softmax(long rows, long length, const float* x, float* out, Mask mask) {
  softmax(rows, length, x, out, mask, true);
}

OUTLINED void softmax_backward(long rows, long length, const float* grad, const float* y, float* out, Mask mask) {
  for_each_row(mask, rows, 2 * length, [=](long r) {
    const long at = r * length;
    const float dot = sum_of(length, [&](long i) { return grad[at + i] * y[at + i]; });
    for_each(length, [&](long i) { out[at + i] = y[at + i] * (grad[at + i] - dot); });
  });
}

OUTLINED void log_softmax(long rows, long length, const float* x, float* out, Mask mask) {
  for_each_row(mask, rows, 2 * length, [=](long r) {
    const long at = r * length;
    const float largest = max_of(length, x + at);
    const float log_total = __builtin_logf(sum_of(length, [&](long i) { return exponential(x[at + i] - largest); }));
    for_each(length, [&](long i) { out[at + i] = x[at + i] - largest - log_total; });
  });
}

OUTLINED void log_softmax_backward(long rows, long length, const float* grad, const float* y, float* out, Mask mask) {
  for_each_row(mask, rows, 2 * length, [=](long r) {
    const long at = r * length;
    const float total = sum_of(length, [&](long i) { return grad[at + i]; });
    for_each(length, [&](long i) { out[at + i] = grad[at + i] - exponential(y[at + i]) * total; });
  });
}

// Computes each row's loss and the logits' gradient. Returns false if a target is out of range.
template <typename T>
OUTLINED bool cross_entropy(long rows, long classes, long target_stride, long grad_stride, long ignored, const T* logits,
                            const int64_t* targets, const float* grad, float* losses, T* grad_logits, Mask mask) {
  for (long r = 0; r < rows; ++r)
    if (targets[r * target_stride] != ignored && uint64_t(targets[r * target_stride]) >= uint64_t(classes)) return false;
  const LiveRows live(mask, rows);
  parallel(live.count * classes * 4, live.count, [=, &live](long begin, long end) {
    Scratch<float> scratch(classes);
    float* const row = scratch;
    for (long n = begin; n < end; ++n) {
      const long r = live[n], at = r * classes;
      const int64_t target = targets[r * target_stride];
      for_each(classes, [&](long i) { row[i] = widen(logits[at + i]); });
      const float largest = max_of(classes, row);
      const float total = sum_of(classes, [&](long i) { return row[i] = exponential(row[i] - largest); });
      const float weight = target == ignored ? 0.f : grad[r * grad_stride], factor = weight / total;
      for_each(classes, [&](long i) { store(grad_logits + at + i, row[i] * factor); });
      losses[r] = target == ignored ? 0.f : __builtin_logf(total) - (widen(logits[at + target]) - largest);
      if (target != ignored) store(grad_logits + at + target, row[target] * factor - weight);
    }
  });
  return true;
}

OUTLINED void layer_norm(long rows, long length, float eps, const float* x, const float* gain, const float* bias, float* out,
                         float* means, float* scales, Mask mask) {
  for_each_row(mask, rows, 2 * length, [=](long r) {
    const long at = r * length;
    const float mean = sum_of(length, [&](long i) { return x[at + i]; }) / length;
    const float squares = sum_of(length, [&](long i) { return (x[at + i] - mean) * (x[at + i] - mean); });
    const float scale = 1.f / __builtin_sqrtf(squares / length + eps);
    for_each(length, [&](long i) { out[at + i] = (x[at + i] - mean) * scale * gain[i] + bias[i]; });
    means[r] = mean, scales[r] = scale;
  });
}

OUTLINED void layer_norm_backward(long rows, long length, const float* grad, const float* x, const float* means,
                                  const float* scales, const float* gain, float* grad_x, float* grad_gain, float* grad_bias,
                                  Mask mask) {
  auto normal = [=](long r, long i) { return (x[r * length + i] - means[r]) * scales[r]; };
  for_each_row(mask, rows, 2 * length, [=](long r) {
    const long at = r * length;
    const float mean = sum_of(length, [&](long i) { return grad[at + i] * gain[i]; }) / length;
    const float dot = sum_of(length, [&](long i) { return grad[at + i] * gain[i] * normal(r, i); }) / length;
    for_each(length, [&](long i) { grad_x[at + i] = (grad[at + i] * gain[i] - mean - normal(r, i) * dot) * scales[r]; });
  });
  const LiveRows live(mask, rows);
  sum_columns(live, length, grad_gain, [=](long r, long i) { return grad[r * length + i] * normal(r, i); });
  sum_columns(live, length, grad_bias, [=](long r, long i) { return grad[r * length + i]; });
}

// Copies micro-batch j's rows to their positions in the whole batch's tensor.
template <typename T>
OUTLINED void collect(long runs, long chunk, long num_micro_batches, const T* part, long j, T* whole) {
  for (long r = 0; r < runs; ++r) memcpy(whole + (r * num_micro_batches + j) * chunk, part + r * chunk, chunk * sizeof(T));
}
