// What the programs share: tensors as they are passed, and vectors as wide as this processor's.

#pragma once
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

// Its rows may lie apart, and each is dense. `data` is null for an optional one that is not given.
typedef struct {
    void *data;
    int64_t rows, stride, width, last_size;
} Tensor;

// A program is given the tensors that it reads, then those that it writes. It returns 0, or one of these.
enum { OUT_OF_MEMORY = 1, BAD_INDEX = 2 };
#define PROGRAM(name) int name(const Tensor *t, const double *options, int threads)
// Waking the other threads costs more than a few rows do.
#define FOR_ROWS(row, tensor)                                                                                          \
    int is_large = (tensor).rows * (tensor).width > 16384;                                                             \
    _Pragma("omp parallel for num_threads(threads) if (is_large)") for (int64_t row = 0; row < (tensor).rows; row++)
#define FOR_VECTORS(at, count, width) for (int64_t at = 0, count; (count = (width) - at) > 0; at += LANES)

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));

INLINE float *row_of(Tensor tensor, int64_t row) {
    return tensor.data ? (float *)tensor.data + row * tensor.stride : 0;
}

INLINE vec all(float value) { return value - (vec){0}; }

INLINE vec where(ivec is_true, vec a, vec b) { return (vec)((is_true & (ivec)a) | (~is_true & (ivec)b)); }

INLINE vec larger(vec a, vec b) { return where(a > b, a, b); }

// Lanes beyond `count` are zero.
INLINE vec load(const float *from, int64_t count) {
    if (count >= LANES) return *(const vec *)from;
    vec part = {0};
    memcpy(&part, from, 4 * count);
    return part;
}

INLINE void store(float *to, int64_t count, vec value) {
    if (count >= LANES) *(vec *)to = value;
    else memcpy(to, &value, 4 * count);
}

INLINE vec lane_numbers(void) {
    vec numbers = {0};
#pragma GCC unroll 16
    for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
    return numbers;
}

// In place, of as many vectors as each has lanes. Each round interleaves the first half of them with the second.
INLINE void transpose(vec *square) {
    ivec low, high;
#pragma GCC unroll 16
    for (int lane = 0; lane < LANES; lane++)
        low[lane] = lane / 2 + lane % 2 * LANES, high[lane] = low[lane] + LANES / 2;
#pragma GCC unroll 4
    for (int round = 1; round < LANES; round *= 2) {
        vec next[LANES];
#pragma GCC unroll 16
        for (int n = 0; n < LANES; n++)
            next[n] = __builtin_shuffle(square[n / 2], square[n / 2 + LANES / 2], n % 2 ? high : low);
        memcpy(square, next, sizeof next);
    }
}

INLINE float sum_of(vec x) {
    ivec lanes = __builtin_convertvector(lane_numbers(), ivec);
#pragma GCC unroll 4
    for (int half = LANES / 2; half; half /= 2) x += __builtin_shuffle(x, lanes ^ half);
    return x[0];
}

// Good to 2e-7. It is zero below -50 and level above 50, so that no slow subnormal numbers follow. NaN stays NaN.
INLINE vec exponential(vec x) {
    ivec is_tiny = x < -50.0f;
    x = where(is_tiny, all(0), where(x > 50.0f, all(50), x));
    // Adding this rounds to a whole number, which then stands in the low bits.
    const float rounder = 12582912.0f;
    vec shifted = x * 1.44269504f + rounder, twos = shifted - rounder;
    vec r = x - twos * 0.693359375f + twos * 2.12194440e-4f;
    vec series = ((((r * (1 / 720.0f) + 1 / 120.0f) * r + 1 / 24.0f) * r + 1 / 6.0f) * r + 0.5f) * r * r + r + 1.0f;
    return where(is_tiny, all(0), series * (vec)((((ivec)shifted & 0x3ff) + 127) << 23));
}

INLINE vec sigmoid(vec x) { return 1.0f / (1.0f + exponential(-x)); }
