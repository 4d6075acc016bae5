// A matrix product of blocks that are in the cache, by tiles that stay in the registers.

#pragma once
#include "vectors.h"

#define TILE_ROWS 4
#if defined(__AVX512F__) || defined(__aarch64__)
#define TILE_VECTORS 4
#else
#define TILE_VECTORS 3
#endif

// It is read a number at a time, so swapping its steps transposes it.
typedef struct {
    const float *data;
    int64_t row_step, column_step;
} Left;

INLINE void tile(Left a, const float *b, int64_t b_step, float *c, int64_t c_step, int depth, int adds, int vectors) {
    vec sums[TILE_ROWS][4];
#pragma GCC unroll 16
    for (int n = 0; n < TILE_ROWS * vectors; n++)
        sums[n / vectors][n % vectors] = adds ? ((vec *)(c + n / vectors * c_step))[n % vectors] : all(0);
    for (int k = 0; k < depth; k++) {
#pragma GCC unroll 16
        for (int n = 0; n < TILE_ROWS * vectors; n++)
            sums[n / vectors][n % vectors] +=
                a.data[n / vectors * a.row_step + k * a.column_step] * ((const vec *)(b + k * b_step))[n % vectors];
    }
#pragma GCC unroll 16
    for (int n = 0; n < TILE_ROWS * vectors; n++)
        ((vec *)(c + n / vectors * c_step))[n % vectors] = sums[n / vectors][n % vectors];
}

// c = a b, or c += a b. Rows are rounded up to whole tiles and columns to whole vectors, so both must have that room.
static void product(Left a, const float *b, int64_t b_step, float *c, int64_t c_step, int rows, int depth, int columns,
                    int adds) {
    for (int column = 0; column < columns; column += TILE_VECTORS * LANES) {
        int vectors = MIN(TILE_VECTORS, (columns - column + LANES - 1) / LANES);
        for (int row = 0; row < rows; row += TILE_ROWS) {
            Left part = {a.data + row * a.row_step, a.row_step, a.column_step};
            float *to = c + row * c_step + column;
            // Each count is a constant in its own copy of the loop.
            if (vectors == 4) tile(part, b + column, b_step, to, c_step, depth, adds, 4);
            else if (vectors == 3) tile(part, b + column, b_step, to, c_step, depth, adds, 3);
            else if (vectors == 2) tile(part, b + column, b_step, to, c_step, depth, adds, 2);
            else tile(part, b + column, b_step, to, c_step, depth, adds, 1);
        }
    }
}
