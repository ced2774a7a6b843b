// Scaled dot-product attention, a head at a time, on matmul's tiles. Scores never leave the cache, and
// those after the last key that the mask shows are not computed.
#pragma once
#include "matmul.hpp"
#include "rows.hpp"

// A tensor of [batch, head, row, column] whose columns are adjacent.
template <typename T>
struct Heads {
  T* data;
  long batch_stride, head_stride, row_stride;
  T* row(long batch, long head, long r) const { return data + batch * batch_stride + head * head_stride + r * row_stride; }
};
template <typename T>
Heads(T*, long, long, long) -> Heads<T>;

template <long BATCH, long HEADS, long QUERIES, long KEYS, long SIZE, bool CAUSAL>
struct Attention {
  static constexpr long PADDED_KEYS = pieces(KEYS, TILE_COLUMNS) * TILE_COLUMNS;
  static constexpr long PADDED_SIZE = pieces(SIZE, TILE_COLUMNS) * TILE_COLUMNS;
  static constexpr long STRIDE = PADDED_KEYS + 16;  // of scores; a power of two would crowd one cache set
  static constexpr long WORK = BATCH * HEADS * QUERIES * KEYS * SIZE / 8;

  // One head's rows as contiguous floats.
  template <long ROWS>
  struct Matrix : Scratch<float> {
    Matrix() : Scratch<float>(ROWS * SIZE) {}
    template <typename T>
    void load(Heads<T> from, long batch, long head, float scale = 1) {
      for (long r = 0; r < ROWS; ++r) {
        const T* source = from.row(batch, head, r);
        for_each(SIZE, [&, to = data + r * SIZE](long i) { to[i] = widen(source[i]) * scale; });
      }
    }
    template <typename T>
    void save(Heads<T> to, long batch, long head, float scale = 1) const {
      for (long r = 0; r < ROWS; ++r) {
        T* target = to.row(batch, head, r);
        for_each(SIZE, [&, from = data + r * SIZE](long i) { store(target + i, from[i] * scale); });
      }
    }
    // As the right side of a product: itself, or its transpose.
    void pack(float* panels) const { pack_panels<SIZE, SIZE, 1>(0, SIZE, ROWS, data, panels); }
    void pack_transposed(float* panels) const { pack_panels<ROWS, 1, SIZE>(0, ROWS, SIZE, data, panels); }
  };

  static long visible(long query) { return CAUSAL ? smaller(query + 1, KEYS) : KEYS; }
  static long padded(long keys) { return pieces(keys, TILE_COLUMNS) * TILE_COLUMNS; }

  // How many keys, in whole strips and no fewer than `keys`, hold all that queries m..m + rows can see.
  template <typename M>
  static long reach(Heads<M> mask, long batch, long head, long m, long rows, long keys) {
    for (long query = m + rows - 1; query >= m; --query) {
      long end = visible(query);
      if (mask.data)
        for (const M* row = mask.row(batch, head, query); end > keys && widen(row[end - 1]) == -__builtin_inff();) --end;
      keys = end > keys ? end : keys;
    }
    return smaller(KEYS, pieces(keys, TILE_ROWS) * TILE_ROWS);
  }

  template <long ROWS>
  static void against_keys(const float* rows, const float* transposed, long keys, float* out) {
    for (long n = 0; n < keys; n += TILE_COLUMNS)
      tile<ROWS, TILE_COLUMNS, SIZE, 1>(SIZE, rows, transposed + n * SIZE, nullptr, 0, out + n, STRIDE);
  }

  // out (+)= weights times rows `first`..`first + depth` of a packed matrix of TOTAL rows.
  template <long ROWS, long A_ROW, long A_INNER, long TOTAL>
  static void mix(const float* weights, const float* panels, long first, long depth, bool adds, float* out) {
    in_pieces<SIZE, TILE_COLUMNS>(0, SIZE, [&](long n, auto columns) {
      tile<ROWS, columns.value, A_ROW, A_INNER>(depth, weights, panels + n * TOTAL + first * TILE_COLUMNS,
                                                adds ? out + n : nullptr, SIZE, out + n, SIZE);
    });
  }

  // Adds the mask to one query's scores, and hides those from its last visible key up to `width`.
  template <typename M>
  static void apply_mask(float* scores, Heads<M> mask, long batch, long head, long query, long width) {
    const long shown = smaller(visible(query), width);
    if (mask.data) for_each(shown, [&, row = mask.row(batch, head, query)](long i) { scores[i] += widen(row[i]); });
    for (long i = shown; i < width; ++i) scores[i] = -__builtin_inff();
  }

  template <typename T, typename M>
  static void forward(float scale, Heads<T> query, Heads<T> key, Heads<T> value, Heads<M> mask, Heads<T> out,
                      Heads<float> log_totals) {
    parallel<WORK>(BATCH * HEADS, [=](long begin, long end) {
      Matrix<QUERIES> q, mixed;
      Matrix<KEYS> loaded;
      Scratch<float> k_transposed(PADDED_KEYS * SIZE), v(KEYS * PADDED_SIZE), scores(TILE_ROWS * STRIDE);
      for (long index = begin; index < end; ++index) {
        const long batch = index / HEADS, head = index % HEADS;
        q.load(query, batch, head, scale);
        loaded.load(key, batch, head), loaded.pack_transposed(k_transposed);
        loaded.load(value, batch, head), loaded.pack(v);
        in_pieces<QUERIES, TILE_ROWS>(0, QUERIES, [&](long m, auto rows) {
          const long keys = reach(mask, batch, head, m, rows.value, 0), width = padded(keys);
          float shares[TILE_ROWS];
          against_keys<rows.value>(q + m * SIZE, k_transposed, keys, scores);
          for (long r = 0; r < rows.value; ++r) {
            float* const row = scores + r * STRIDE;
            apply_mask(row, mask, batch, head, m + r, width);
            float largest = largest_of(width, row);
            if (largest == -__builtin_inff()) largest = 0;  // as in torch, a query that sees nothing gives zeros
            const float total = total_of(width, [&](long i) { return row[i] = exponential(row[i] - largest); });
            shares[r] = total == 0 ? 0.f : 1.f / total;
            *log_totals.row(batch, head, m + r) = total == 0 ? 0.f : largest + __builtin_logf(total);
          }
          mix<rows.value, STRIDE, 1, KEYS>(scores, v, 0, keys, false, mixed + m * SIZE);
          for (long r = 0; r < rows.value; ++r)
            for_each(SIZE, [&, row = mixed + (m + r) * SIZE](long i) { row[i] *= shares[r]; });
        });
        mixed.save(out, batch, head);
      }
    });
  }

  template <typename T, typename M>
  static void backward(float scale, Heads<T> grad, Heads<T> query, Heads<T> key, Heads<T> value, Heads<T> out,
                       Heads<float> log_totals, Heads<M> mask, Heads<T> grad_query, Heads<T> grad_key,
                       Heads<T> grad_value) {
    constexpr long BLOCK = 8 * TILE_ROWS;  // queries whose scores are held at once
    parallel<WORK>(BATCH * HEADS, [=](long begin, long end) {
      Matrix<QUERIES> q, g, dq;
      Matrix<KEYS> dk, dv;
      Scratch<float> k_transposed(PADDED_KEYS * SIZE), v_transposed(PADDED_KEYS * SIZE), k(KEYS * PADDED_SIZE);
      Scratch<float> q_packed(QUERIES * PADDED_SIZE), g_packed(QUERIES * PADDED_SIZE);
      Scratch<float> weights(BLOCK * STRIDE), slopes(BLOCK * STRIDE);
      for (long index = begin; index < end; ++index) {
        const long batch = index / HEADS, head = index % HEADS;
        q.load(query, batch, head, scale), q.pack(q_packed);
        g.load(grad, batch, head), g.pack(g_packed);
        dk.load(key, batch, head), dk.pack_transposed(k_transposed), dk.pack(k);
        dv.load(value, batch, head), dv.pack_transposed(v_transposed);
        memset(dk, 0, KEYS * SIZE * 4), memset(dv, 0, KEYS * SIZE * 4);
        for (long m0 = 0; m0 < QUERIES; m0 += BLOCK) {
          const long m1 = smaller(QUERIES, m0 + BLOCK);
          long keys = 0, reaches[BLOCK / TILE_ROWS];  // of each strip of queries; they only rise
          in_pieces<QUERIES, TILE_ROWS>(m0, m1, [&](long m, auto rows) {
            reaches[(m - m0) / TILE_ROWS] = keys = reach(mask, batch, head, m, rows.value, keys);
            const long width = padded(keys);
            float *const p = weights + (m - m0) * STRIDE, *const ds = slopes + (m - m0) * STRIDE;
            against_keys<rows.value>(q + m * SIZE, k_transposed, keys, p);
            against_keys<rows.value>(g + m * SIZE, v_transposed, keys, ds);
            for (long r = 0, at = 0; r < rows.value; ++r, at += STRIDE) {
              const T* const mixed = out.row(batch, head, m + r);
              const float* const grad_row = g + (m + r) * SIZE;
              const float along = total_of(SIZE, [&](long i) { return grad_row[i] * widen(mixed[i]); });
              const float log_total = *log_totals.row(batch, head, m + r);
              apply_mask(p + at, mask, batch, head, m + r, width);
              for_each(width, [&](long i) {
                p[at + i] = exponential(p[at + i] - log_total);
                ds[at + i] = p[at + i] * (ds[at + i] - along);
              });
            }
            mix<rows.value, STRIDE, 1, KEYS>(ds, k, 0, keys, false, dq + m * SIZE);
          });
          long strip = 0;
          in_pieces<KEYS, TILE_ROWS>(0, keys, [&](long n, auto rows) {
            while (reaches[strip] <= n) ++strip;  // the queries before it have no scores for these keys
            const long first = m0 + strip * TILE_ROWS, at = (first - m0) * STRIDE + n;
            mix<rows.value, 1, STRIDE, QUERIES>(weights + at, g_packed, first, m1 - first, true, dv + n * SIZE);
            mix<rows.value, 1, STRIDE, QUERIES>(slopes + at, q_packed, first, m1 - first, true, dk + n * SIZE);
          });
        }
        dq.save(grad_query, batch, head, scale), dk.save(grad_key, batch, head), dv.save(grad_value, batch, head);
      }
    });
  }
};
