// Sums, softmaxes, layer norms and losses over contiguous rows.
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

template <typename Body>
INLINE void for_each(long length, Body body) {
#pragma omp simd
  for (long i = 0; i < length; ++i) body(i);
}

INLINE float largest_of(long length, const float* x) {
  float largest = -__builtin_inff();
#pragma omp simd reduction(max : largest)
  for (long i = 0; i < length; ++i) largest = x[i] > largest ? x[i] : largest;
  return largest;
}

template <long ROWS, long LENGTH, typename Body>
INLINE void for_each_row(Body body) {
  parallel<ROWS * LENGTH * 2>(ROWS, [=](long begin, long end) {
    for (long r = begin; r < end; ++r) body(r, r * LENGTH);
  });
}

// out[i] is the sum over r of term(r, i), taken in short runs, which round less than one long one.
template <long ROWS, long LENGTH, typename T, typename Term>
INLINE void sum_columns(T* out, Term term) {
  constexpr long WIDTH = smaller(LENGTH, 256);
  parallel<ROWS * LENGTH>(pieces(LENGTH, WIDTH), [=](long begin, long end) {
    for (long first = begin * WIDTH; first < end * WIDTH; first += WIDTH) {
      const long width = smaller(WIDTH, LENGTH - first);
      float total[WIDTH] = {};
      for (long start = 0; start < ROWS; start += 128) {
        float run[WIDTH] = {};
        for (long r = start; r < smaller(ROWS, start + 128); ++r)
          for_each(width, [&](long i) { run[i] += term(r, first + i); });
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

template <long OUTER, long LENGTH, long INNER, typename T, typename Result>
static void sum(const T* x, Result* out) {
  for_each_row<OUTER, LENGTH * INNER>([=](long o, long at) {
    if constexpr (INNER == 1) {
      store(out + o, total_of(LENGTH, [&](long i) { return widen(x[at + i]); }));
    } else {
      sum_columns<LENGTH, INNER>(out + o * INNER, [=](long r, long i) { return widen(x[at + r * INNER + i]); });
    }
  });
}

// With SAFE, a row that is masked altogether gives zeros.
template <long ROWS, long LENGTH, bool SAFE = false>
static void softmax(const float* x, float* out) {
  for_each_row<ROWS, LENGTH>([=](long, long at) {
    float largest = largest_of(LENGTH, x + at);
    if (SAFE && largest == -__builtin_inff()) largest = 0;
    const float total = total_of(LENGTH, [&](long i) { return out[at + i] = exponential(x[at + i] - largest); });
    const float share = SAFE && total == 0 ? 0.f : 1.f / total;
    for_each(LENGTH, [&](long i) { out[at + i] *= share; });
  });
}

template <long ROWS, long LENGTH>
static void safe_softmax(const float* x, float* out) {
  softmax<ROWS, LENGTH, true>(x, out);
}

template <long ROWS, long LENGTH>
static void softmax_backward(const float* grad, const float* y, float* out) {
  for_each_row<ROWS, LENGTH>([=](long, long at) {
    const float along = total_of(LENGTH, [&](long i) { return grad[at + i] * y[at + i]; });
    for_each(LENGTH, [&](long i) { out[at + i] = y[at + i] * (grad[at + i] - along); });
  });
}

template <long ROWS, long LENGTH>
static void log_softmax(const float* x, float* out) {
  for_each_row<ROWS, LENGTH>([=](long, long at) {
    const float largest = largest_of(LENGTH, x + at);
    const float log_total = __builtin_logf(total_of(LENGTH, [&](long i) { return exponential(x[at + i] - largest); }));
    for_each(LENGTH, [&](long i) { out[at + i] = x[at + i] - largest - log_total; });
  });
}

template <long ROWS, long LENGTH>
static void log_softmax_backward(const float* grad, const float* y, float* out) {
  for_each_row<ROWS, LENGTH>([=](long, long at) {
    const float total = total_of(LENGTH, [&](long i) { return grad[at + i]; });
    for_each(LENGTH, [&](long i) { out[at + i] = grad[at + i] - exponential(y[at + i]) * total; });
  });
}

// Each row's loss and its gradient, given that of the loss. False means a target that is no class.
template <long ROWS, long CLASSES, long TARGET_STRIDE, long GRAD_STRIDE, long IGNORED, typename T>
static bool cross_entropy(const T* logits, const int64_t* targets, const float* grad, float* losses, T* slopes) {
  for (long r = 0; r < ROWS; ++r)
    if (targets[r * TARGET_STRIDE] != IGNORED && uint64_t(targets[r * TARGET_STRIDE]) >= CLASSES) return false;
  parallel<ROWS * CLASSES * 4>(ROWS, [=](long begin, long end) {
    Scratch<float> scratch(CLASSES);
    float* const row = scratch;
    for (long r = begin, at = r * CLASSES; r < end; ++r, at += CLASSES) {
      const int64_t target = targets[r * TARGET_STRIDE];
      for_each(CLASSES, [&](long i) { row[i] = widen(logits[at + i]); });
      const float largest = largest_of(CLASSES, row);
      const float total = total_of(CLASSES, [&](long i) { return row[i] = exponential(row[i] - largest); });
      const float weight = target == IGNORED ? 0.f : grad[r * GRAD_STRIDE], share = weight / total;
      for_each(CLASSES, [&](long i) { store(slopes + at + i, row[i] * share); });
      losses[r] = target == IGNORED ? 0.f : __builtin_logf(total) - (widen(logits[at + target]) - largest);
      if (target != IGNORED) store(slopes + at + target, row[target] * share - weight);
    }
  });
  return true;
}

template <long ROWS, long LENGTH>
static void layer_norm(float eps, const float* x, const float* gain, const float* bias, float* out, float* means,
                       float* scales) {
  for_each_row<ROWS, LENGTH>([=](long r, long at) {
    const float mean = total_of(LENGTH, [&](long i) { return x[at + i]; }) / LENGTH;
    const float squares = total_of(LENGTH, [&](long i) { return (x[at + i] - mean) * (x[at + i] - mean); });
    const float scale = 1.f / __builtin_sqrtf(squares / LENGTH + eps);
    for_each(LENGTH, [&](long i) { out[at + i] = (x[at + i] - mean) * scale * gain[i] + bias[i]; });
    means[r] = mean, scales[r] = scale;
  });
}

template <long ROWS, long LENGTH>
static void layer_norm_backward(const float* grad, const float* x, const float* means, const float* scales,
                                const float* gain, float* grad_x, float* grad_gain, float* grad_bias) {
  auto normal = [=](long r, long i) { return (x[r * LENGTH + i] - means[r]) * scales[r]; };
  for_each_row<ROWS, LENGTH>([=](long r, long at) {
    const float mean = total_of(LENGTH, [&](long i) { return grad[at + i] * gain[i]; }) / LENGTH;
    const float along = total_of(LENGTH, [&](long i) { return grad[at + i] * gain[i] * normal(r, i); }) / LENGTH;
    for_each(LENGTH, [&](long i) { grad_x[at + i] = (grad[at + i] * gain[i] - mean - normal(r, i) * along) * scales[r]; });
  });
  sum_columns<ROWS, LENGTH>(grad_gain, [=](long r, long i) { return grad[r * LENGTH + i] * normal(r, i); });
  sum_columns<ROWS, LENGTH>(grad_bias, [=](long r, long i) { return grad[r * LENGTH + i]; });
}

template <typename T, long RUNS, long CHUNK, long PARTS>
static void collect(const T* part, long j, T* whole) {
  for (long r = 0; r < RUNS; ++r) memcpy(whole + (r * PARTS + j) * CHUNK, part + r * CHUNK, CHUNK * sizeof(T));
}
