// Matmul: C = A B, skipping the dead rows of A and the dead part of the inner axis.
//
// A tile of C is accumulated in registers, from a few rows of A in the L1 cache and a packed block of B in L2.
// A tile has a pointer for each of its rows, so dead rows between them cost nothing.
#pragma once
#include <utility>

#include "basics.hpp"

#if defined(__AVX512F__)
constexpr long LANES = 16, TILE_VECTORS = 4;
#elif defined(__AVX__)
constexpr long LANES = 8, TILE_VECTORS = 2;
#elif defined(__aarch64__)
constexpr long LANES = 4, TILE_VECTORS = 4;
#else
constexpr long LANES = 4, TILE_VECTORS = 2;
#endif
constexpr long TILE_ROWS = 6, TILE_COLUMNS = LANES * TILE_VECTORS;
constexpr long BLOCK_ROWS = 8 * TILE_ROWS, BLOCK_COLUMNS = 256, BLOCK_DEPTH = 256;

typedef float Vector __attribute__((vector_size(LANES * 4), aligned(4), may_alias));
typedef float Quad __attribute__((vector_size(16), aligned(4), may_alias));

#define UNROLLED _Pragma("GCC unroll 16")

// Only the first `count` lanes touch memory. The others load as zeros.
#if defined(__AVX512F__)
INLINE Vector load_first(long count, const void* from) {
  return __builtin_ia32_loadups512_mask((const float*)from, Vector{}, (1 << count) - 1);
}
INLINE void store_first(long count, void* to, Vector values) {
  __builtin_ia32_storeups512_mask((float*)to, values, (1 << count) - 1);
}
#else
INLINE Vector load_first(long count, const void* from) {
  Vector values = {};
  UNROLLED for (long n = 0; n < LANES; ++n) if (n < count) values[n] = ((const float*)from)[n];
  return values;
}
INLINE void store_first(long count, void* to, Vector values) {
  UNROLLED for (long n = 0; n < LANES; ++n) if (n < count) ((float*)to)[n] = values[n];
}
#endif

// Up to TILE_ROWS rows of A, and the rows of C that they give.
struct Strip {
  const float* a[TILE_ROWS];  // entries past `rows` repeat the last row, so that they are safe to read
  float* c[TILE_ROWS];
  long rows, a_step, depth;
  bool adds;  // add to C instead of overwriting it
  const float* bias;
};

// Computes one tile of C. Each row of `b` must be readable in whole vectors, even past `columns`.
template <long VECTORS>
OUTLINED void tile(const Strip& strip, const float* b, long b_step, long column, long columns) {
  Vector sums[TILE_ROWS][VECTORS] = {};
  const float* a[TILE_ROWS];
  UNROLLED for (long r = 0; r < TILE_ROWS; ++r) {
    a[r] = strip.a[r];
    UNROLLED for (long n = 0; n < VECTORS * LANES; n += 16) __builtin_prefetch(strip.c[r] + column + n, 1);
  }
  const long a_step = strip.a_step;
  _Pragma("GCC unroll 2") for (long k = strip.depth, at = 0; k > 0; --k, at += a_step, b += b_step) {
    UNROLLED for (long r = 0; r < TILE_ROWS; ++r) {
      UNROLLED for (long v = 0; v < VECTORS; ++v) sums[r][v] += a[r][at] * ((const Vector*)b)[v];
    }
  }
  const long rows = strip.rows;
  const bool adds = strip.adds;
  const float* const bias = strip.bias ? strip.bias + column : nullptr;
  const long rest = columns - (VECTORS - 1) * LANES;  // columns in the last vector
  UNROLLED for (long r = 0; r < TILE_ROWS; ++r) {
    if (r == rows) return;
    Vector* const row = (Vector*)(strip.c[r] + column);
    const Vector* const start = adds ? row : (const Vector*)bias;
    UNROLLED for (long v = 0; v < VECTORS; ++v) {
      if (v < VECTORS - 1 || rest == LANES) row[v] = start ? sums[r][v] + start[v] : sums[r][v];
      else store_first(rest, row + v, start ? sums[r][v] + load_first(rest, start + v) : sums[r][v]);
    }
  }
}

// Computes columns `begin..end` of a strip. `b_step` is B's row stride, and `b_next` its panel stride.
OUTLINED void multiply_strip(const Strip& strip, const float* b, long b_step, long b_next, long begin, long end) {
  for (long n = begin; n < end; n += TILE_COLUMNS, b += b_next) {
    const long columns = smaller(TILE_COLUMNS, end - n), vectors = ceil_div(columns, LANES);
    if (vectors == TILE_VECTORS) tile<TILE_VECTORS>(strip, b, b_step, n, columns);
    else if (vectors == 1) tile<1>(strip, b, b_step, n, columns);
    else if (vectors == 2) tile<2>(strip, b, b_step, n, columns);
    else tile<TILE_VECTORS - 1>(strip, b, b_step, n, columns);
  }
}

// Interleaves the lanes of two vectors, starting from lane FIRST of each.
template <long FIRST, typename V, size_t... LANE>
INLINE V interleave(V even, V odd, std::index_sequence<LANE...>) {
  return V{(LANE % 2 ? odd : even)[FIRST + LANE / 2]...};
}

// Interleaving the upper half of the rows with the lower half, log2(SIDE) times over, transposes a square.
template <typename V, long SIDE = sizeof(V) / 4>
INLINE void transpose_square(const float* from, long from_stride, float* to, long to_stride) {
  V rows[SIDE], mixed[SIDE];
  UNROLLED for (long r = 0; r < SIDE; ++r) {
    memcpy(&rows[r], from + r * from_stride, sizeof(V));
    __builtin_prefetch(from + (r + SIDE) * from_stride, 0, 2);
  }
  UNROLLED for (long round = 1; round < SIDE; round *= 2) {
    UNROLLED for (long r = 0; r < SIDE / 2; ++r) {
      mixed[2 * r] = interleave<0>(rows[r], rows[r + SIDE / 2], std::make_index_sequence<SIDE>());
      mixed[2 * r + 1] = interleave<SIDE / 2>(rows[r], rows[r + SIDE / 2], std::make_index_sequence<SIDE>());
    }
    UNROLLED for (long r = 0; r < SIDE; ++r) rows[r] = mixed[r];
  }
  UNROLLED for (long r = 0; r < SIDE; ++r) memcpy(to + r * to_stride, &rows[r], sizeof(V));
}

// A square that would reach past an edge is moved back, and so overlaps the one before it.
template <typename V, long SIDE = sizeof(V) / 4>
INLINE void transpose_in_squares(long rows, long columns, const float* from, long from_stride, float* to, long to_stride) {
  for (long row = 0; row < rows; row += SIDE)
    for (long column = 0; column < columns; column += SIDE) {
      const long r = smaller(row, rows - SIDE), c = smaller(column, columns - SIDE);
      transpose_square<V>(from + r * from_stride + c, from_stride, to + c * to_stride + r, to_stride);
    }
}

OUTLINED void transpose(long rows, long columns, const float* from, long from_stride, float* to, long to_stride) {
  const long side = smaller(rows, columns);
  // Only AVX-512 interleaves whole vectors in one instruction.
  if (LANES == 16 && side >= 16) return transpose_in_squares<Vector>(rows, columns, from, from_stride, to, to_stride);
  if (side >= 4) return transpose_in_squares<Quad>(rows, columns, from, from_stride, to, to_stride);
  for (long r = 0; r < rows; ++r)
    for (long c = 0; c < columns; ++c) to[c * to_stride + r] = from[r * from_stride + c];
}

struct Operand {
  const float* data;
  long next, row, column;  // strides: to the next matrix of a batch, and within one
};

// Copies the rows `inner` of B, from column `begin` to `end`, into panels of TILE_COLUMNS.
OUTLINED void pack_right(Operand b, const long* inner, long depth, long begin, long end, float* panels) {
  const long whole = (end - begin) / TILE_COLUMNS * TILE_COLUMNS, rest = end - begin - whole;
  if (rest % LANES)
    for (long k = 0; k < depth; ++k) ((Vector*)(panels + whole * depth + k * TILE_COLUMNS))[rest / LANES] = Vector{};
  if (b.row == 1 && depth && inner[depth - 1] - inner[0] < depth) {
    for (long n = begin; n < end; n += TILE_COLUMNS)
      transpose(smaller(TILE_COLUMNS, end - n), depth, b.data + n * b.column + inner[0], b.column,
                panels + (n - begin) * depth, TILE_COLUMNS);
    return;
  }
  for (long k = 0; k < depth; ++k) {
    const float* const from = b.data + inner[k] * b.row + begin * b.column;
    float* const to = panels + k * TILE_COLUMNS;
    if (b.column != 1) {
      for (long n = 0; n < end - begin; ++n) to[n / TILE_COLUMNS * TILE_COLUMNS * depth + n % TILE_COLUMNS] = from[n * b.column];
      continue;
    }
    for (long n = 0; n < whole; n += TILE_COLUMNS) {
      UNROLLED for (long v = 0; v < TILE_VECTORS; ++v) ((Vector*)(to + n * depth))[v] = ((const Vector*)(from + n))[v];
    }
    UNROLLED for (long n = 0; n < TILE_COLUMNS; n += LANES) {
      if (n < rest) *(Vector*)(to + whole * depth + n) = load_first(smaller(LANES, rest - n), from + whole + n);
    }
  }
}

// Copies up to BLOCK_ROWS rows of A, at the columns `inner`, into a column-major block.
OUTLINED void pack_left(Operand a, const long* rows, long height, const long* inner, long depth, float* block) {
  const bool is_adjacent = a.row == 1 && rows[height - 1] - rows[0] < height;
  for (long k = 0; k < depth; ++k, block += BLOCK_ROWS) {
    const float* const from = a.data + inner[k] * a.column;
    if (is_adjacent && height == BLOCK_ROWS) {
      UNROLLED for (long m = 0; m < BLOCK_ROWS; m += LANES) {
        *(Vector*)(block + m) = *(const Vector*)(from + rows[0] + m);
        __builtin_prefetch(from + rows[0] + m + BLOCK_ROWS, 0, 2);
      }
    } else if (is_adjacent) {
      memcpy(block, from + rows[0], height * 4);
    } else {
      for (long m = 0; m < height; ++m) block[m] = from[rows[m] * a.row];
    }
  }
}

struct Matmul {
  Operand a, b;
  const float* bias;
  bool adds;
  float* c;
  long c_row;
};

// Computes the given rows of C, from column `begin` to `end`.
OUTLINED void multiply_part(const Matmul& p, const long* rows, long height, long begin, long end, const LiveRows& inner) {
  if (!height || begin >= end) return;
  const long slices = inner.count ? ceil_div(inner.count, BLOCK_DEPTH) : 1, slice = ceil_div(inner.count, slices);
  // Columns of A with a large stride evict each other from the cache, so pack A if several tiles read it.
  const bool packs_left = inner.has_gaps() || (p.a.column > 64 && end - begin > TILE_COLUMNS);
  const long panel_floats = slice * ceil_div(smaller(end - begin, BLOCK_COLUMNS), TILE_COLUMNS) * TILE_COLUMNS;
  Scratch<float> panels(panel_floats + packs_left * slice * BLOCK_ROWS);
  float* const block = panels + panel_floats;
  for (long n0 = begin; n0 < end; n0 += BLOCK_COLUMNS) {
    const long n1 = smaller(end, n0 + BLOCK_COLUMNS);
    for (long s = 0; s < slices; ++s) {
      const long* const ks = inner + s * slice;
      Strip strip;
      strip.depth = smaller(slice, inner.count - s * slice), strip.a_step = packs_left ? BLOCK_ROWS : p.a.column;
      strip.adds = p.adds || s > 0, strip.bias = p.bias;
      pack_right(p.b, ks, strip.depth, n0, n1, panels);
      const float* const left = p.a.data + (strip.depth ? ks[0] : 0) * p.a.column;
      for (long m = 0; m < height; m += TILE_ROWS) {
        if (packs_left && m % BLOCK_ROWS == 0) pack_left(p.a, rows + m, smaller(BLOCK_ROWS, height - m), ks, strip.depth, block);
        strip.rows = smaller(TILE_ROWS, height - m);
        for (long r = 0; r < TILE_ROWS; ++r) {
          const long own = m + smaller(r, strip.rows - 1);
          strip.a[r] = packs_left ? block + own % BLOCK_ROWS : left + rows[own] * p.a.row;
          strip.c[r] = p.c + rows[own] * p.c_row;
        }
        multiply_strip(strip, panels, TILE_COLUMNS, TILE_COLUMNS * strip.depth, n0, n1);
      }
    }
  }
}

// Dead columns are skipped only before the first live column and after the last.
OUTLINED void matmul(long M, long N, long K, Operand a, Operand b, const float* bias, bool adds, float* c, Mask row_mask,
                     Mask column_mask, Mask inner_mask) {
  const LiveRows rows(row_mask, M), inner(inner_mask, K);
  if (adds && !inner.count) return;
  long first = 0, end = N;
  while (column_mask && first < end && !column_mask[first]) ++first;
  while (column_mask && first < end && !column_mask[end - 1]) --end;
  const long height = rows.count, width = end - first, work = (height + TILE_ROWS) * width * (inner.count + 16) / 32;
  // Split C among the threads in a grid of near-square parts, which minimises their reads of A and B.
  const long threads = threads_for(work);
  long down = 1;
  for (long parts = 2; parts <= threads; ++parts)
    if (threads % parts == 0 && height / parts + width * parts / threads < height / down + width * down / threads) down = parts;
  const long across = threads / down;
  const Matmul problem{a, b, bias, adds, c, N};
  parallel(work, threads, [&](long begin, long stop) {
    auto row = [=](long part) { return smaller(height, ceil_div(height, TILE_ROWS) * part / down * TILE_ROWS); };
    auto column = [=](long part) { return first + smaller(width, ceil_div(width, TILE_COLUMNS) * part / across * TILE_COLUMNS); };
    for (long part = begin; part < stop; ++part) {
      const long y = part / across, x = part % across;
      multiply_part(problem, rows + row(y), row(y + 1) - row(y), column(x), column(x + 1), inner);
    }
  });
}

OUTLINED void batched_matmul(long count, long M, long N, long K, Operand a, Operand b, float* c, Mask row_mask,
                             Mask column_mask, Mask inner_mask) {
  Queue queue{count};
  parallel(count * M * N * K / 32, count, [&](long, long) {
    for (long i; queue.take(i);)
      matmul(M, N, K, {a.data + i * a.next, 0, a.row, a.column}, {b.data + i * b.next, 0, b.row, b.column}, nullptr, false,
             c + i * M * N, from_row(row_mask, i * M), from_row(column_mask, i * N), from_row(inner_mask, i * K));
  });
}
