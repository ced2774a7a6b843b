// Sums, softmaxes, layer norms and losses over the live ones of contiguous rows.
#pragma once
#include "basics.hpp"

// Adds `term(i)` for i below `length`. Short runs go in float32 lanes and their totals in a double.
template <typename Term>
INLINE float total_of(long length, Term term) {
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

INLINE float largest_of(long length, const float* x) {
  float largest = -__builtin_inff();
#pragma omp simd reduction(max : largest)
  for (long i = 0; i < length; ++i) largest = x[i] > largest ? x[i] : largest;
  return largest;
}

// out[i] is the sum over the live rows r of term(r, i), taken in short runs, which round less than one long one.
template <typename T, typename Term>
INLINE void sum_columns(const Live& rows, long length, T* out, Term term) {
  constexpr long WIDTH = 512, GRAIN = 64;
  parallel(rows.count * length, pieces(length, GRAIN), [=, &rows](long begin, long end) {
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
      store(out + r, total_of(length, [&](long i) { return widen(x[r * length + i]); }));
    });
  for_each_row(nullptr, outer, length * inner, [=](long o) {
    const T* const rows = x + o * length * inner;
    sum_columns(Live(from_row(mask, o * length), length), inner, out + o * inner,
                [=](long r, long i) { return widen(rows[r * inner + i]); });
  });
}

// With `is_safe`, a row that is masked altogether gives zeros.
OUTLINED void softmax(long rows, long length, const float* x, float* out, Mask mask, bool is_safe = false) {
  for_each_row(mask, rows, 2 * length, [=](long r) {
    const long at = r * length;
    float largest = largest_of(length, x + at);
    if (is_safe && largest == -__builtin_inff()) largest = 0;
    const float total = total_of(length, [&](long i) { return out[at + i] = exponential(x[at + i] - largest); });
    const float share = is_safe && total == 0 ? 0.f : 1.f / total;
    for_each(length, [&](long i) { out[at + i] *= share; });
  });
}

INLINE void safe_softmax(long rows, long length, const float* x, float* out, Mask mask) {
  softmax(rows, length, x, out, mask, true);
}

OUTLINED void softmax_backward(long rows, long length, const float* grad, const float* y, float* out, Mask mask) {
  for_each_row(mask, rows, 2 * length, [=](long r) {
    const long at = r * length;
    const float along = total_of(length, [&](long i) { return grad[at + i] * y[at + i]; });
    for_each(length, [&](long i) { out[at + i] = y[at + i] * (grad[at + i] - along); });
  });
}

OUTLINED void log_softmax(long rows, long length, const float* x, float* out, Mask mask) {
  for_each_row(mask, rows, 2 * length, [=](long r) {
    const long at = r * length;
    const float largest = largest_of(length, x + at);
    const float log_total = __builtin_logf(total_of(length, [&](long i) { return exponential(x[at + i] - largest); }));
    for_each(length, [&](long i) { out[at + i] = x[at + i] - largest - log_total; });
  });
}

OUTLINED void log_softmax_backward(long rows, long length, const float* grad, const float* y, float* out, Mask mask) {
  for_each_row(mask, rows, 2 * length, [=](long r) {
    const long at = r * length;
    const float total = total_of(length, [&](long i) { return grad[at + i]; });
    for_each(length, [&](long i) { out[at + i] = grad[at + i] - exponential(y[at + i]) * total; });
  });
}

// Each row's loss and its gradient, given that of the loss. False means a target that is no class.
template <typename T>
OUTLINED bool cross_entropy(long rows, long classes, long target_stride, long grad_stride, long ignored, const T* logits,
                            const int64_t* targets, const float* grad, float* losses, T* slopes, Mask mask) {
  for (long r = 0; r < rows; ++r)
    if (targets[r * target_stride] != ignored && uint64_t(targets[r * target_stride]) >= uint64_t(classes)) return false;
  const Live live(mask, rows);
  parallel(live.count * classes * 4, live.count, [=, &live](long begin, long end) {
    Scratch<float> scratch(classes);
    float* const row = scratch;
    for (long n = begin; n < end; ++n) {
      const long r = live[n], at = r * classes;
      const int64_t target = targets[r * target_stride];
      for_each(classes, [&](long i) { row[i] = widen(logits[at + i]); });
      const float largest = largest_of(classes, row);
      const float total = total_of(classes, [&](long i) { return row[i] = exponential(row[i] - largest); });
      const float weight = target == ignored ? 0.f : grad[r * grad_stride], share = weight / total;
      for_each(classes, [&](long i) { store(slopes + at + i, row[i] * share); });
      losses[r] = target == ignored ? 0.f : __builtin_logf(total) - (widen(logits[at + target]) - largest);
      if (target != ignored) store(slopes + at + target, row[target] * share - weight);
    }
  });
  return true;
}

OUTLINED void layer_norm(long rows, long length, float eps, const float* x, const float* gain, const float* bias, float* out,
                         float* means, float* scales, Mask mask) {
  for_each_row(mask, rows, 2 * length, [=](long r) {
    const long at = r * length;
    const float mean = total_of(length, [&](long i) { return x[at + i]; }) / length;
    const float squares = total_of(length, [&](long i) { return (x[at + i] - mean) * (x[at + i] - mean); });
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
    const float mean = total_of(length, [&](long i) { return grad[at + i] * gain[i]; }) / length;
    const float along = total_of(length, [&](long i) { return grad[at + i] * gain[i] * normal(r, i); }) / length;
    for_each(length, [&](long i) { grad_x[at + i] = (grad[at + i] * gain[i] - mean - normal(r, i) * along) * scales[r]; });
  });
  const Live live(mask, rows);
  sum_columns(live, length, grad_gain, [=](long r, long i) { return grad[r * length + i] * normal(r, i); });
  sum_columns(live, length, grad_bias, [=](long r, long i) { return grad[r * length + i]; });
}

template <typename T>
OUTLINED void collect(long runs, long chunk, long parts, const T* part, long j, T* whole) {
  for (long r = 0; r < runs; ++r) memcpy(whole + (r * parts + j) * chunk, part + r * chunk, chunk * sizeof(T));
}
