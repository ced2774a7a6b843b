// Scaled dot-product attention with dropout. It computes one head at a time, with the tiles of matmul.hpp.
//
// A head's live queries and keys are gathered first. The scores stay in the CPU cache, and scores past the
// last visible key are not computed.
#pragma once
#include "matmul.hpp"
#include "rows.hpp"

// A tensor of [batch, head, row, column] whose columns are adjacent.
template <typename T>
struct Heads {
  T* data;
  long batch_stride, head_stride, row_stride;
};
template <typename T>
Heads(T*, long, long, long) -> Heads<T>;

struct Attention {
  long batch, heads, queries, keys, size;
  bool is_causal;
  float scale, keep;  // `keep` is 1 - the dropout probability
  Heads<int32_t> row_keys;  // dropout's random keys; null without dropout
  const int32_t* column_keys;
  Mask live_queries, live_keys;

  long work() const { return batch * heads * queries * keys * size / 8; }
};

// Rows of floats that a tile can read in whole vectors.
struct Matrix : Scratch<float> {
  const long stride;
  Matrix(long rows, long columns) : Scratch<float>(rows * padded(columns)), stride(padded(columns)) {
    memset(data, 0, rows * stride * 4);
  }
  // An odd multiple avoids cache-set conflicts.
  static long padded(long columns) { return (ceil_div(columns, 16) | 1) * 16; }
  float* row(long r) const { return data + r * stride; }
};

// c (+)= a b for up to TILE_ROWS rows of a, whose strides are given.
OUTLINED void multiply(long rows, long columns, long depth, const float* a, long a_row, long a_step, const Matrix& b,
                       long b_first, bool adds, const Matrix& c, long c_first) {
  Strip strip;
  strip.rows = rows, strip.a_step = a_step, strip.depth = depth, strip.adds = adds, strip.bias = nullptr;
  for (long r = 0; r < TILE_ROWS; ++r)
    strip.a[r] = a + smaller(r, rows - 1) * a_row, strip.c[r] = c.row(c_first + smaller(r, rows - 1));
  multiply_strip(strip, b.row(b_first), b.stride, TILE_COLUMNS, 0, ceil_div(columns, LANES) * LANES);
}

// One head of one sample. Query and key indices count only the live ones.
struct Head {
  const Attention& of;
  const long batch, head;
  const LiveRows queries, keys;
  Scratch<int32_t> column_keys;

  Head(const Attention& of, long index)
      : of(of), batch(index / of.heads), head(index % of.heads),
        queries(from_row(of.live_queries, index * of.queries), of.queries),
        keys(from_row(of.live_keys, index * of.keys), of.keys), column_keys(of.keys + LANES) {
    if (of.column_keys)
      for (long n = 0; n < keys.count; ++n) column_keys[n] = of.column_keys[keys[n]];
  }

  template <typename T>
  T* row(Heads<T> tensor, long r) const {
    return tensor.data + batch * tensor.batch_stride + head * tensor.head_stride + r * tensor.row_stride;
  }

  template <typename T>
  __attribute__((noinline)) void load(Heads<T> from, const LiveRows& rows, const Matrix& to, float scale = 1) const {
    for (long r = 0; r < rows.count; ++r)
      for_each(of.size, [=, source = row(from, rows[r]), target = to.row(r)](long i) { target[i] = widen(source[i]) * scale; });
  }

  template <typename T>
  __attribute__((noinline)) void save(const Matrix& from, const LiveRows& rows, Heads<T> to, float scale = 1) const {
    for (long r = 0; r < rows.count; ++r)
      for_each(of.size, [=, source = from.row(r), target = row(to, rows[r])](long i) { store(target + i, source[i] * scale); });
  }

  void transpose_keys(const Matrix& from, const Matrix& to) const {
    transpose(keys.count, of.size, from, from.stride, to, to.stride);
  }

  // The number of keys that the causal mask lets a query see.
  long causal_keys(long query) const {
    if (!of.is_causal) return keys.count;
    long low = 0, high = keys.count;
    while (low < high) {
      const long middle = (low + high) / 2;
      keys[middle] <= queries[query] ? low = middle + 1 : high = middle;
    }
    return low;
  }

  // The number of keys that covers all that queries m..m + rows can see: at least `least`, in whole strips.
  template <typename M>
  long visible_keys(Heads<M> mask, long m, long rows, long least) const {
    for (long query = m + rows - 1; query >= m; --query) {
      long end = causal_keys(query);
      if (mask.data)
        for (const M* bias = row(mask, queries[query]); end > least && widen(bias[keys[end - 1]]) == -__builtin_inff();) --end;
      least = end > least ? end : least;
    }
    return smaller(keys.count, ceil_div(least, TILE_ROWS) * TILE_ROWS);
  }

  // Adds the mask to one query's scores, and sets those past its causal limit to -inf, up to `width`.
  template <typename M>
  void apply_mask(float* scores, Heads<M> mask, long query, long width) const {
    const long shown = smaller(causal_keys(query), width);
    if (mask.data) {
      const M* const bias = row(mask, queries[query]);
      if (keys.has_gaps())
        for (long n = 0; n < shown; ++n) scores[n] += widen(bias[keys[n]]);
      else
        for_each(shown, [=, first = bias + keys.first()](long n) { scores[n] += widen(first[n]); });
    }
    for (long n = shown; n < width; ++n) scores[n] = -__builtin_inff();
  }

  int32_t row_key(long query) const { return *row(of.row_keys, queries[query]); }
};

// Replaces scores with unnormalised softmax weights. As in torch, a fully masked row gives zeros.
struct Exponentials {
  float largest, total;
  Exponentials(float* scores, long width) : largest(max_of(width, scores)) {
    if (largest == -__builtin_inff()) largest = 0;
    total = sum_of(width, [=, top = largest](long n) { return scores[n] = exponential(scores[n] - top); });
  }
  float inverse_total() const { return total == 0 ? 0.f : 1.f / total; }
  float log_total() const { return total == 0 ? 0.f : largest + __builtin_logf(total); }
};

template <typename T, typename M>
OUTLINED void attention(const Attention& of, Heads<T> query, Heads<T> key, Heads<T> value, Heads<M> mask, Heads<T> out,
                        Heads<float> logsumexp) {
  Queue queue{of.batch * of.heads};
  parallel(of.work(), queue.count, [&](long, long) {
    const Matrix q(of.queries, of.size), v(of.keys, of.size), k_transposed(of.size, of.keys);
    const Matrix scores(TILE_ROWS, of.keys), output(TILE_ROWS, of.size);
    for (long index; queue.take(index);) {
      const Head head(of, index);
      head.load(query, head.queries, q, of.scale);
      head.load(key, head.keys, v), head.transpose_keys(v, k_transposed);
      head.load(value, head.keys, v);
      for (long m = 0; m < head.queries.count; m += TILE_ROWS) {
        const long rows = smaller(TILE_ROWS, head.queries.count - m);
        const long keys = head.visible_keys(mask, m, rows, 0), width = ceil_div(keys, LANES) * LANES;
        float factors[TILE_ROWS];
        multiply(rows, keys, of.size, q.row(m), q.stride, 1, k_transposed, 0, false, scores, 0);
        for (long r = 0; r < rows; ++r) {
          float* const weights = scores.row(r);
          head.apply_mask(weights, mask, m + r, width);
          const Exponentials exponentials(weights, width);
          factors[r] = exponentials.inverse_total() / of.keep;
          *head.row(logsumexp, head.queries[m + r]) = exponentials.log_total();
          if (of.column_keys)
            for_each(width, [=, own = head.row_key(m + r), others = head.column_keys.data, keep = of.keep](long n) {
              weights[n] *= is_kept(own, others[n], keep) ? 1.f : 0.f;
            });
        }
        multiply(rows, of.size, keys, scores, scores.stride, 1, v, 0, false, output, 0);
        for (long r = 0; r < rows; ++r)
          for_each(of.size, [from = output.row(r), to = head.row(out, head.queries[m + r]), factor = factors[r]](long i) {
            store(to + i, from[i] * factor);
          });
      }
    }
  });
}

// In place, turns one query's scores into softmax weights, and the weights' gradients into the scores'.
OUTLINED void softmax_backward_row(const Head& head, long query, long width, float log_total, float dot, float* weights,
                                   float* grad_scores) {
  if (!head.of.column_keys)
    return for_each(width, [=](long n) {
      weights[n] = exponential(weights[n] - log_total);
      grad_scores[n] = weights[n] * (grad_scores[n] - dot);
    });
  // With dropout, torch recomputes the softmax. Using `log_total` would differ if finfo.min hides all keys.
  const float factor = Exponentials(weights, width).inverse_total(), keep = head.of.keep, gain = 1.f / keep;
  for_each(width, [=, own = head.row_key(query), others = head.column_keys.data](long n) {
    const float weight = weights[n] * factor, noise = is_kept(own, others[n], keep) ? gain : 0.f;
    grad_scores[n] = weight * (grad_scores[n] * noise - dot);
    weights[n] = weight * noise;
  });
}

template <typename T, typename M>
OUTLINED void attention_backward(const Attention& of, Heads<T> grad, Heads<T> query, Heads<T> key, Heads<T> value,
                                 Heads<T> out, Heads<float> logsumexp, Heads<M> mask, Heads<T> grad_query,
                                 Heads<T> grad_key, Heads<T> grad_value) {
  Queue queue{of.batch * of.heads};
  parallel(of.work(), queue.count, [&](long, long) {
    const Matrix q(of.queries, of.size), g(of.queries, of.size), dq(of.queries, of.size);
    const Matrix k(of.keys, of.size), dk(of.keys, of.size), dv(of.keys, of.size);
    const Matrix k_transposed(of.size, of.keys), v_transposed(of.size, of.keys);
    const Matrix weights(BLOCK_ROWS, of.keys), grad_scores(BLOCK_ROWS, of.keys);
    for (long index; queue.take(index);) {
      const Head head(of, index);
      head.load(query, head.queries, q, of.scale), head.load(grad, head.queries, g);
      head.load(value, head.keys, k), head.transpose_keys(k, v_transposed);
      head.load(key, head.keys, k), head.transpose_keys(k, k_transposed);
      memset(dk, 0, head.keys.count * dk.stride * 4), memset(dv, 0, head.keys.count * dv.stride * 4);
      for (long m0 = 0; m0 < head.queries.count; m0 += BLOCK_ROWS) {
        const long m1 = smaller(head.queries.count, m0 + BLOCK_ROWS);
        long keys = 0, strip_keys[BLOCK_ROWS / TILE_ROWS];  // for each strip of queries; never decreasing
        for (long m = m0; m < m1; m += TILE_ROWS) {
          const long rows = smaller(TILE_ROWS, m1 - m), at = m - m0;
          strip_keys[at / TILE_ROWS] = keys = head.visible_keys(mask, m, rows, keys);
          const long width = ceil_div(keys, LANES) * LANES;
          multiply(rows, keys, of.size, q.row(m), q.stride, 1, k_transposed, 0, false, weights, at);
          multiply(rows, keys, of.size, g.row(m), g.stride, 1, v_transposed, 0, false, grad_scores, at);
          for (long r = 0; r < rows; ++r) {
            const long place = head.queries[m + r];
            const float dot = sum_of(
                of.size, [own = g.row(m + r), output = head.row(out, place)](long i) { return own[i] * widen(output[i]); });
            head.apply_mask(weights.row(at + r), mask, m + r, width);
            softmax_backward_row(head, m + r, width, *head.row(logsumexp, place), dot, weights.row(at + r),
                                 grad_scores.row(at + r));
          }
          multiply(rows, of.size, keys, grad_scores.row(at), grad_scores.stride, 1, k, 0, false, dq, m);
        }
        for (long n = 0, strip = 0; n < keys; n += TILE_ROWS) {
          while (strip_keys[strip] <= n) ++strip;  // earlier strips of queries cannot see these keys
          const long rows = smaller(TILE_ROWS, keys - n), at = strip * TILE_ROWS, depth = m1 - m0 - at;
          multiply(rows, of.size, depth, weights.row(at) + n, 1, weights.stride, g, m0 + at, true, dv, n);
          multiply(rows, of.size, depth, grad_scores.row(at) + n, 1, grad_scores.stride, q, m0 + at, true, dk, n);
        }
      }
      head.save(dq, head.queries, grad_query, of.scale);
      head.save(dk, head.keys, grad_key), head.save(dv, head.keys, grad_value);
    }
  });
}
