// torch's SGD, Adam and AdamW for all the weights of a group, in one call and one pass over memory.
#pragma once
#include "basics.hpp"

struct Weight {
  float *values, *first_moment, *second_moment, *step;
  long size;
};

template <typename Body>
INLINE void for_each_value(long size, Body body) {
  parallel(2 * size, pieces(size, 64), [=](long begin, long end) {
#pragma omp simd
    for (long i = begin * 64; i < smaller(size, end * 64); ++i) body(i);
  });
}

// `scale` is what averaging and clipping multiply the gradients by.
extern "C" void sgd(long count, const Weight* weights, const float* const* gradients, double scale_, double rate_,
                    double decay_, double momentum_, double dampening, double nesterov) {
  const float scale = scale_, rate = rate_, decay = decay_, momentum = momentum_, kept = 1 - dampening;
  const float of_gradient = nesterov ? 1 : 0, of_velocity = nesterov ? momentum : 1;
  for (long w = 0; w < count; ++w) {
    float *const values = weights[w].values, *const velocity = weights[w].first_moment;
    const float* const gradient = gradients[w];
    if (!velocity) {
      for_each_value(weights[w].size, [=](long i) { values[i] -= rate * (scale * gradient[i] + decay * values[i]); });
      continue;
    }
    for_each_value(weights[w].size, [=](long i) {
      const float g = scale * gradient[i] + decay * values[i];
      const float v = velocity[i] = momentum * velocity[i] + kept * g;
      values[i] -= rate * (of_gradient * g + of_velocity * v);
    });
  }
}

extern "C" void adam(long count, const Weight* weights, const float* const* gradients, double scale_, double rate,
                     double decay, double beta1, double beta2, double eps_, double decoupled) {
  const float shrink = decoupled ? 1 - rate * decay : 1, added_decay = decoupled ? 0 : decay;
  const float scale = scale_, new1 = 1 - beta1, old2 = beta2, new2 = 1 - beta2, eps = eps_;
  for (long w = 0; w < count; ++w) {
    float *const values = weights[w].values, *const first = weights[w].first_moment;
    float* const second = weights[w].second_moment;
    const float* const gradient = gradients[w];
    const double step = *weights[w].step += 1;
    const float stride = rate / (1 - __builtin_pow(beta1, step));
    const float correction = 1 / __builtin_sqrt(1 - __builtin_pow(beta2, step));
    for_each_value(weights[w].size, [=](long i) {
      const float g = scale * gradient[i] + added_decay * values[i];
      const float m = first[i] += new1 * (g - first[i]);
      const float v = second[i] = old2 * second[i] + new2 * g * g;
      values[i] = values[i] * shrink - stride * m / (__builtin_sqrtf(v) * correction + eps);
    });
  }
}
