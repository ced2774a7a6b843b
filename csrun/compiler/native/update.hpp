// torch's SGD, Adam and AdamW for all the weights of a group, in one call and one pass over memory.
#pragma once
#include "basics.hpp"

struct Weight {
  float *values, *first_moment, *second_moment, *step;
  long size;
};

extern "C" void sgd(long count, const Weight* weights, const float* const* gradients, double rate_, double decay_,
                    double momentum_, double dampening, double nesterov_) {
  const float rate = rate_, decay = decay_, momentum = momentum_, kept = 1 - dampening;
  const bool nesterov = nesterov_;
  for (long w = 0; w < count; ++w) {
    float *values = weights[w].values, *velocity = weights[w].first_moment;
    const float* gradient = gradients[w];
    const long size = weights[w].size;
    if (!velocity) {
#pragma omp simd
      for (long i = 0; i < size; ++i) values[i] -= rate * (gradient[i] + decay * values[i]);
      continue;
    }
#pragma omp simd
    for (long i = 0; i < size; ++i) {
      const float g = gradient[i] + decay * values[i];
      const float v = velocity[i] = momentum * velocity[i] + kept * g;
      values[i] -= rate * ((nesterov ? g : 0.f) + (nesterov ? momentum : 1.f) * v);
    }
  }
}

extern "C" void adam(long count, const Weight* weights, const float* const* gradients, double rate, double decay,
                     double beta1, double beta2, double eps_, double decoupled) {
  const float shrink = decoupled ? 1 - rate * decay : 1, added_decay = decoupled ? 0 : decay;
  const float new1 = 1 - beta1, old2 = beta2, new2 = 1 - beta2, eps = eps_;
  for (long w = 0; w < count; ++w) {
    float *values = weights[w].values, *first = weights[w].first_moment, *second = weights[w].second_moment;
    const float* gradient = gradients[w];
    const long size = weights[w].size;
    const double step = *weights[w].step += 1;
    const float stride = rate / (1 - __builtin_pow(beta1, step));
    const float correction = 1 / __builtin_sqrt(1 - __builtin_pow(beta2, step));
#pragma omp simd
    for (long i = 0; i < size; ++i) {
      const float g = gradient[i] + added_decay * values[i];
      const float m = first[i] += new1 * (g - first[i]);
      const float v = second[i] = old2 * second[i] + new2 * g * g;
      values[i] = values[i] * shrink - stride * m / (__builtin_sqrtf(v) * correction + eps);
    }
  }
}
