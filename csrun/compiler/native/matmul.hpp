// C = A B for a shape and strides that are known when compiling.
//
// A tile of C stays in registers while a panel of B, packed to lie in the L1 cache, meets rows of A from L2.
#pragma once
#include "basics.hpp"

#if defined(__AVX512F__)
constexpr long LANES = 16, TILE_VECTORS = 4, DEPTH = 128;
#elif defined(__AVX__)
constexpr long LANES = 8, TILE_VECTORS = 2, DEPTH = 256;
#elif defined(__aarch64__)
constexpr long LANES = 4, TILE_VECTORS = 4, DEPTH = 256;
#else
constexpr long LANES = 4, TILE_VECTORS = 2, DEPTH = 256;
#endif
constexpr long TILE_ROWS = 6, TILE_COLUMNS = LANES * TILE_VECTORS;
constexpr long BLOCK_ROWS = 16 * TILE_ROWS, BLOCK_COLUMNS = 1024;

typedef float Vector __attribute__((vector_size(LANES * 4), aligned(4), may_alias));
typedef float Quad __attribute__((vector_size(16), aligned(4), may_alias));

#define UNROLLED _Pragma("GCC unroll 16")

// `start`, if given, holds what the tile begins from: a bias (stride 0) or C itself.
template <long ROWS, long COLUMNS, long A_ROW, long A_INNER>
__attribute__((noinline)) static void tile(long depth, const float* a, const float* panel, const float* start,
                                           long start_stride, float* c, long c_stride) {
  constexpr long FULL = COLUMNS / LANES, REST = COLUMNS % LANES, VECTORS = FULL + (REST > 0);
  Vector sums[ROWS][VECTORS] = {};
  UNROLLED for (long r = 0; r < ROWS; ++r) {
    UNROLLED for (long n = 0; n < COLUMNS + 15; n += 16) __builtin_prefetch(c + r * c_stride + smaller(n, COLUMNS - 1), 1);
  }
  _Pragma("GCC unroll 4") for (long k = 0; k < depth; ++k, a += A_INNER, panel += TILE_COLUMNS) {
    UNROLLED for (long r = 0; r < ROWS; ++r) {
      UNROLLED for (long v = 0; v < VECTORS; ++v) sums[r][v] += a[r * A_ROW] * ((const Vector*)panel)[v];
    }
  }
  UNROLLED for (long r = 0; r < ROWS; ++r) {
    float* row = c + r * c_stride;
    const float* from = start + r * start_stride;
    UNROLLED for (long v = 0; v < FULL; ++v) {
      ((Vector*)row)[v] = start ? sums[r][v] + ((const Vector*)from)[v] : sums[r][v];
    }
    if constexpr (REST > 0) {
      const Vector last = sums[r][FULL];
      UNROLLED for (long n = 0; n < REST; ++n) {
        row[FULL * LANES + n] = start ? last[n] + from[FULL * LANES + n] : last[n];
      }
    }
  }
}

INLINE void transpose_quad(const float* from, long from_stride, float* to, long to_stride) {
  const Quad a = *(const Quad*)from, b = *(const Quad*)(from + from_stride);
  const Quad c = *(const Quad*)(from + 2 * from_stride), d = *(const Quad*)(from + 3 * from_stride);
  const Quad ab_low = {a[0], b[0], a[1], b[1]}, ab_high = {a[2], b[2], a[3], b[3]};
  const Quad cd_low = {c[0], d[0], c[1], d[1]}, cd_high = {c[2], d[2], c[3], d[3]};
  *(Quad*)to = Quad{ab_low[0], ab_low[1], cd_low[0], cd_low[1]};
  *(Quad*)(to + to_stride) = Quad{ab_low[2], ab_low[3], cd_low[2], cd_low[3]};
  *(Quad*)(to + 2 * to_stride) = Quad{ab_high[0], ab_high[1], cd_high[0], cd_high[1]};
  *(Quad*)(to + 3 * to_stride) = Quad{ab_high[2], ab_high[3], cd_high[2], cd_high[3]};
}

// Copies `depth` x USED values into a panel whose rows are WIDTH long.
template <long USED, long WIDTH, long INNER, long ACROSS>
INLINE void pack(long depth, const float* from, float* panel) {
  if constexpr (USED < WIDTH) memset(panel, 0, depth * WIDTH * 4);
  if constexpr (ACROSS == 1) {
    for (long k = 0; k < depth; ++k) memcpy(panel + k * WIDTH, from + k * INNER, USED * 4);
  } else {
    constexpr long QUADS = INNER == 1 ? USED / 4 * 4 : 0;
    const long quad_depth = depth / 4 * 4;
    for (long n = 0; n < QUADS; n += 4)
      for (long k = 0; k < quad_depth; k += 4) transpose_quad(from + n * ACROSS + k, ACROSS, panel + k * WIDTH + n, WIDTH);
    for (long n = 0; n < USED; ++n)
      for (long k = n < QUADS ? quad_depth : 0; k < depth; ++k) panel[k * WIDTH + n] = from[k * INNER + n * ACROSS];
  }
}

// Calls `body(start, length)` for each piece of `begin..end`, with the length as a constant.
template <long VALUE>
struct Constant {
  static constexpr long value = VALUE;
};
template <long TOTAL, long PIECE, typename Body>
INLINE void in_pieces(long begin, long end, Body body) {
  long at = begin;
  if constexpr (TOTAL >= PIECE)
    for (; at + PIECE <= end; at += PIECE) body(at, Constant<PIECE>());
  if constexpr (TOTAL % PIECE > 0)
    if (at < end) body(at, Constant<TOTAL % PIECE>());
}

// Packs columns n0..n1 of B, `depth` rows of them, panel after panel.
template <long N, long INNER, long ACROSS>
INLINE void pack_panels(long n0, long n1, long depth, const float* b, float* panels) {
  // Rows that lie far apart are read a few at a time from end to end, as the prefetcher likes them.
  const long rows = ACROSS == 1 && INNER > 256 ? 8 : depth;
  for (long k = 0; k < depth; k += rows)
    in_pieces<N, TILE_COLUMNS>(n0, n1, [&](long n, auto columns) {
      pack<columns.value, TILE_COLUMNS, INNER, ACROSS>(smaller(rows, depth - k), b + k * INNER + n * ACROSS,
                                                       panels + (n - n0) * depth + k * TILE_COLUMNS);
    });
}

template <long M, long N, long K, long A_ROW, long A_INNER, long B_INNER, long B_COLUMN>
__attribute__((noinline)) static void matmul_part(long m_begin, long m_end, long n_begin, long n_end, const float* a,
                                                  const float* b, const float* bias, bool adds, float* c) {
  constexpr long SLICE = pieces(K, pieces(K, DEPTH));
  // A small product takes all its rows at once, so each panel is used up right after it is packed.
  constexpr bool IS_SMALL = M <= 2 * BLOCK_ROWS && N * K <= 1 << 17;
  constexpr long ROWS = IS_SMALL ? 2 * BLOCK_ROWS : BLOCK_ROWS;
  constexpr long PANELS = SLICE * TILE_COLUMNS * (IS_SMALL ? 1 : pieces(smaller(N, BLOCK_COLUMNS), TILE_COLUMNS));
  constexpr bool PACKS_A = A_INNER > 64 && N > 4 * TILE_COLUMNS;  // far-apart columns evict one another
  Scratch<float> panels(PANELS + PACKS_A * SLICE * ROWS);
  float* const strips = panels + PANELS;
  for (long n0 = n_begin; n0 < n_end; n0 += BLOCK_COLUMNS) {
    const long n1 = smaller(n_end, n0 + BLOCK_COLUMNS);
    for (long k0 = 0; k0 < K; k0 += SLICE) {
      const long depth = smaller(SLICE, K - k0);
      const bool continues = adds || k0 > 0;
      if constexpr (!IS_SMALL) pack_panels<N, B_INNER, B_COLUMN>(n0, n1, depth, b + k0 * B_INNER, panels);
      for (long m0 = m_begin; m0 < m_end; m0 += ROWS) {
        const long m1 = smaller(m_end, m0 + ROWS);
        if constexpr (PACKS_A)
          for (long k = 0; k < depth; k += 8)
            in_pieces<M, TILE_ROWS>(m0, m1, [&](long m, auto rows) {
              pack<rows.value, TILE_ROWS, A_INNER, A_ROW>(smaller(8, depth - k), a + m * A_ROW + (k0 + k) * A_INNER,
                                                          strips + (m - m0) * depth + k * TILE_ROWS);
            });
        in_pieces<N, TILE_COLUMNS>(n0, n1, [&](long n, auto columns) {
          constexpr long COLUMNS = columns.value;
          float* const panel = panels + (IS_SMALL ? 0 : (n - n0) * depth);
          if constexpr (IS_SMALL) pack<COLUMNS, TILE_COLUMNS, B_INNER, B_COLUMN>(depth, b + k0 * B_INNER + n * B_COLUMN, panel);
          in_pieces<M, TILE_ROWS>(m0, m1, [&](long m, auto rows) {
            float* const corner = c + m * N + n;
            const float* const start = continues ? corner : bias ? bias + n : nullptr;
            const float* const left = PACKS_A ? strips + (m - m0) * depth : a + m * A_ROW + k0 * A_INNER;
            tile<rows.value, COLUMNS, PACKS_A ? 1 : A_ROW, PACKS_A ? TILE_ROWS : A_INNER>(
                depth, left, panel, start, continues ? N : 0, corner, N);
          });
        });
      }
    }
  }
}

template <long M, long N, long K, long... STRIDES>
static void matmul(const float* a, const float* b, const float* bias, bool adds, float* c) {
  constexpr long WORK = M * N * K / 32;
  // Threads take a grid of parts, as square as can be: each part reads its own rows of A and columns of B.
  const long threads = threads_for(WORK);
  long down = 1;
  for (long parts = 2; parts <= threads; ++parts)
    if (threads % parts == 0 && M / parts + N * parts / threads < M / down + N * down / threads) down = parts;
  const long across = threads / down;
  parallel<WORK>(threads, [=](long begin, long end) {
    auto row = [=](long part) { return smaller(M, pieces(M, TILE_ROWS) * part / down * TILE_ROWS); };
    auto column = [=](long part) { return smaller(N, pieces(N, TILE_COLUMNS) * part / across * TILE_COLUMNS); };
    for (long part = begin; part < end; ++part) {
      const long y = part / across, x = part % across;
      matmul_part<M, N, K, STRIDES...>(row(y), row(y + 1), column(x), column(x + 1), a, b, bias, adds, c);
    }
  });
}

template <long COUNT, long A_NEXT, long B_NEXT, long M, long N, long K, long... STRIDES>
static void batched_matmul(const float* a, const float* b, float* c) {
  parallel<COUNT * M * N * K / 32>(COUNT, [=](long begin, long end) {
    for (long i = begin; i < end; ++i)
      matmul_part<M, N, K, STRIDES...>(0, M, 0, N, a + i * A_NEXT, b + i * B_NEXT, nullptr, false, c + i * M * N);
  });
}
