// Sums, softmaxes and losses over contiguous rows.
#pragma once
#include "basics.hpp"

// Adds `term(i)` for i below LENGTH. Short runs go in float32 lanes and their totals in a double.
template <long LENGTH, typename Term>
INLINE float total_of(Term term) {
  double total = 0;
  for (long start = 0; start < LENGTH; start += 512) {
    const long end = smaller(LENGTH, start + 512);
    float run = 0;
#pragma omp simd reduction(+ : run)
    for (long i = start; i < end; ++i) run += term(i);
    total += run;
  }
  return total;
}

template <long LENGTH>
INLINE float largest_of(const float* x) {
  float largest = -__builtin_inff();
#pragma omp simd reduction(max : largest)
  for (long i = 0; i < LENGTH; ++i) largest = x[i] > largest ? x[i] : largest;
  return largest;
}

template <long OUTER, long LENGTH, long INNER, typename T>
static void sum(const T* x, float* out) {
  for (long o = 0; o < OUTER; ++o, x += LENGTH * INNER, out += INNER) {
    if constexpr (INNER == 1) {
      *out = total_of<LENGTH>([&](long i) { return float(x[i]); });
    } else {
      Scratch<float> scratch(INNER);
      float* const run = scratch;
      memset(out, 0, INNER * 4);
      for (long start = 0; start < LENGTH; start += 128) {
        memset(run, 0, INNER * 4);
        for (long r = start; r < smaller(LENGTH, start + 128); ++r) {
#pragma omp simd
          for (long i = 0; i < INNER; ++i) run[i] += float(x[r * INNER + i]);
        }
#pragma omp simd
        for (long i = 0; i < INNER; ++i) out[i] += run[i];
      }
    }
  }
}

template <long ROWS, long LENGTH>
static void softmax(const float* x, float* out) {
  for (long r = 0; r < ROWS; ++r, x += LENGTH, out += LENGTH) {
    const float largest = largest_of<LENGTH>(x);
    const float share = 1.f / total_of<LENGTH>([&](long i) { return out[i] = exponential(x[i] - largest); });
#pragma omp simd
    for (long i = 0; i < LENGTH; ++i) out[i] *= share;
  }
}

template <long ROWS, long LENGTH>
static void softmax_backward(const float* grad, const float* y, float* out) {
  for (long r = 0; r < ROWS; ++r, grad += LENGTH, y += LENGTH, out += LENGTH) {
    const float along = total_of<LENGTH>([&](long i) { return grad[i] * y[i]; });
#pragma omp simd
    for (long i = 0; i < LENGTH; ++i) out[i] = y[i] * (grad[i] - along);
  }
}

template <long ROWS, long LENGTH>
static void log_softmax(const float* x, float* out) {
  for (long r = 0; r < ROWS; ++r, x += LENGTH, out += LENGTH) {
    const float largest = largest_of<LENGTH>(x);
    const float log_total = __builtin_logf(total_of<LENGTH>([&](long i) { return exponential(x[i] - largest); }));
#pragma omp simd
    for (long i = 0; i < LENGTH; ++i) out[i] = x[i] - largest - log_total;
  }
}

template <long ROWS, long LENGTH>
static void log_softmax_backward(const float* grad, const float* y, float* out) {
  for (long r = 0; r < ROWS; ++r, grad += LENGTH, y += LENGTH, out += LENGTH) {
    const float total = total_of<LENGTH>([&](long i) { return grad[i]; });
#pragma omp simd
    for (long i = 0; i < LENGTH; ++i) out[i] = grad[i] - exponential(y[i]) * total;
  }
}

// These two return false for a target that is no class.
template <long ROWS, long CLASSES, long STRIDE, long TARGET_STRIDE, long IGNORED>
static bool nll_loss_forward(const float* scores, const int64_t* targets, float* out, float* total_weight) {
  *total_weight = 0;
  for (long r = 0; r < ROWS; ++r) {
    const int64_t target = targets[r * TARGET_STRIDE];
    if (target != IGNORED && uint64_t(target) >= CLASSES) return false;
    out[r] = target == IGNORED ? 0.f : -scores[r * STRIDE + target];
  }
  return true;
}

template <long ROWS, long CLASSES, long STRIDE, long TARGET_STRIDE, long IGNORED>
static bool nll_loss_backward(const float* grad, const int64_t* targets, float* out) {
  memset(out, 0, ROWS * CLASSES * 4);
  for (long r = 0; r < ROWS; ++r) {
    const int64_t target = targets[r * TARGET_STRIDE];
    if (target == IGNORED) continue;
    if (uint64_t(target) >= CLASSES) return false;
    out[r * CLASSES + target] = -grad[r * STRIDE];
  }
  return true;
}

template <typename T, long RUNS, long CHUNK, long PARTS>
static void collect(const T* part, long j, T* whole) {
  for (long r = 0; r < RUNS; ++r) memcpy(whole + (r * PARTS + j) * CHUNK, part + r * CHUNK, CHUNK * sizeof(T));
}
