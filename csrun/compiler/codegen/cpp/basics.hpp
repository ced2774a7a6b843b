// Helpers for all kernels: scratch memory, threads, row masks, and math functions that vectorise.
// Few standard headers are included, since each one slows every build.
#pragma once
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define OUTLINED static __attribute__((noinline, noclone, unused))

// Memory is aligned by hand: glibc does not reuse a freed aligned block for the next of its size.
INLINE char* allocate(long bytes) {
  char* const memory = (char*)malloc(bytes + 64);
  if (!memory) abort();
  return memory;
}
INLINE char* aligned(char* memory) { return (char*)((uintptr_t(memory) | 63) + 1); }

template <typename T>
struct Scratch {
  char* const memory;
  T* const data;
  explicit Scratch(long size) : memory(allocate(size * sizeof(T))), data((T*)aligned(memory)) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { free(memory); }
  operator T*() const { return data; }
};

INLINE constexpr long smaller(long a, long b) { return a < b ? a : b; }
INLINE constexpr long ceil_div(long total, long divisor) { return (total + divisor - 1) / divisor; }

// torch has loaded an OpenMP runtime. Calling it directly shares torch's threads and needs no linking.
extern "C" {
void GOMP_parallel(void (*)(void*), void*, unsigned, unsigned);
int omp_get_max_threads(), omp_get_num_threads(), omp_get_thread_num(), omp_in_parallel();
}

constexpr long WORK_PER_THREAD = 100000;  // in elementwise operations; less does not pay for waking a thread

INLINE long threads_for(long work) {
  return work < 2 * WORK_PER_THREAD || omp_in_parallel() ? 1 : smaller(omp_get_max_threads(), work / WORK_PER_THREAD);
}

typedef void RangeFunction(const void* body, long begin, long end);

OUTLINED void run_in_parallel(long work, long count, RangeFunction* function, const void* body) {
  const long threads = smaller(threads_for(work), count);
  if (threads <= 1) return function(body, 0, count);
  struct Job {
    RangeFunction* function;
    const void* body;
    long count;
  } job{function, body, count};
  GOMP_parallel(
      [](void* data) {
        const Job& job = *(Job*)data;
        const long thread = omp_get_thread_num(), threads = omp_get_num_threads();
        job.function(job.body, job.count * thread / threads, job.count * (thread + 1) / threads);
      },
      &job, threads, 0);
}

// Splits 0..count among the threads and calls `body(begin, end)`. Results must not depend on the split.
template <typename Body>
INLINE void parallel(long work, long count, Body body) {
  auto function = [](const void* job, long begin, long end) {
    const Body own = *(const Body*)job;  // no store can alias a local copy, so its captures stay in registers
    own(begin, end);
  };
  run_in_parallel(work, count, function, &body);
}

// Hands out 0..count to the threads one at a time, for items of unequal cost.
struct Queue {
  long count, next = 0;
  bool take(long& item) { return (item = __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED)) < count; }
};

// A mask has a byte for each row, which is 0 if the row is dead. Without a mask every row is live.
typedef const uint8_t* Mask;

INLINE Mask from_row(Mask mask, long row) { return mask ? mask + row : nullptr; }

// The indices of the live rows, in order.
struct LiveRows : Scratch<long> {
  long count = 0;
  __attribute__((noinline)) LiveRows(Mask mask, long rows) : Scratch<long>(rows + 1) {
    long found = 0;
    for (long r = 0; r < rows; ++r) data[found] = r, found += !mask || mask[r];
    count = found;
  }
  long first() const { return count ? data[0] : 0; }
  long end() const { return count ? data[count - 1] + 1 : 0; }
  bool has_gaps() const { return end() - first() > count; }
};

template <typename Body>
INLINE void for_each_row(Mask mask, long rows, long work_per_row, Body body) {
  const LiveRows live(mask, rows);
  parallel(live.count * work_per_row, live.count, [=, indices = live.data](long begin, long end) {
    for (long i = begin; i < end; ++i) body(indices[i]);
  });
}

template <typename Body>
INLINE void for_each(long length, Body body) {
#pragma omp simd
  for (long i = 0; i < length; ++i) body(i);
}

// Zeroes the rows that `mask` marks.
template <typename T>
OUTLINED void clear(Mask mask, long rows, long length, T* x) {
  if (length > 1) return for_each_row(mask, rows, length / 2, [=](long r) { memset(x + r * length, 0, length * sizeof(T)); });
  parallel(rows / 2, rows, [=](long begin, long end) {
    for_each(end - begin, [=](long i) { x[begin + i] = mask[begin + i] ? 0 : x[begin + i]; });
  });
}

// Whether dropout keeps the element with these keys. It must match `kept` in runtime/ops/dropout.py.
INLINE bool is_kept(uint32_t row_key, uint32_t column_key, float keep) {
  uint32_t bits = row_key + column_key;
  bits = (bits ^ bits >> 16) * 0x85ebca6bu;
  bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
  return float(int32_t(bits >> 8)) < keep * 16777216.f;
}

INLINE float float_from_bits(uint32_t bits) {
  float value;
  memcpy(&value, &bits, 4);
  return value;
}

// A bfloat16 is stored as a uint16_t, and converted to float for arithmetic.
INLINE float widen(float value) { return value; }
INLINE float widen(uint16_t half) { return float_from_bits(uint32_t(half) << 16); }
INLINE uint16_t to_bfloat16(float value) {
  uint32_t bits;
  memcpy(&bits, &value, 4);
  return value != value ? 0x7fc0 : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}
INLINE void store(float* to, float value) { *to = value; }
INLINE void store(uint16_t* to, float value) { *to = to_bfloat16(value); }

INLINE float power_of_two(int32_t n) { return float_from_bits((n + 127) << 23); }

// e^x = 2^n e^r with |r| <= ln(2)/2, where seven terms of the series reach float32's precision.
INLINE float exponential(float x) {
  x = x < -104.f ? -104.f : x;
  x = x > 89.f ? 89.f : x;
  const float n = (x * 1.44269504f + 12582912.f) - 12582912.f;  // rounds to a whole number
  const float r = (x - n * 0.693359375f) + n * 2.12194440e-4f;
  float sum = 1.f / 720 + r * (1.f / 5040);
  sum = 1.f / 24 + r * (1.f / 120 + r * sum);
  sum = 1.f + r * (1.f + r * (0.5f + r * (1.f / 6 + r * sum)));
  const int32_t half = int32_t(n) >> 1;  // 2^n is split in two, so that the result can overflow and underflow
  return sum * power_of_two(half) * power_of_two(int32_t(n) - half);
}

INLINE float sigmoid(float x) { return 1.f / (1.f + exponential(-x)); }

INLINE float silu_grad(float x) {
  const float s = sigmoid(x);
  return s * (1.f + x * (1.f - s));
}

INLINE float hyperbolic_tangent(float x) {
  const float q = x * x;
  const float near_zero = x + x * q * (-1.f / 3 + q * (2.f / 15 + q * (-17.f / 315 + q * (62.f / 2835))));
  const float elsewhere = 1.f - 2.f / (exponential(2.f * x) + 1.f);
  return q < 0.0625f ? near_zero : elsewhere;
}

// The normal distribution's CDF, given bell = e^(-x^2/2). Abramowitz and Stegun 7.1.26, good to 1e-7.
INLINE float normal_cdf(float x, float bell) {
  const float t = 1.f / (1.f + 0.231641888f * __builtin_fabsf(x));
  const float series = 0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f)));
  const float tail = 0.5f * t * series * bell;
  return x < 0.f ? tail : 1.f - tail;
}

INLINE float gelu(float x) { return x * normal_cdf(x, exponential(-0.5f * x * x)); }

INLINE float gelu_grad(float x) {
  const float bell = exponential(-0.5f * x * x);
  return normal_cdf(x, bell) + 0.398942280f * x * bell;
}

INLINE float gelu_tanh(float x) { return x * sigmoid(1.595769122f * x * (1.f + 0.044715f * x * x)); }

INLINE float gelu_tanh_grad(float x) {
  const float s = sigmoid(1.595769122f * x * (1.f + 0.044715f * x * x));
  return s + x * s * (1.f - s) * 1.595769122f * (1.f + 0.134145f * x * x);
}
