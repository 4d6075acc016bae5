// Both programs begin with the cosines, the sines and the two norms' weights, and then have queries, keys and values.

#include "norm.h"

// `y` may be `x`.
INLINE void rotate(const float *x, const Tensor *t, int64_t row, float direction, int64_t size, float *y) {
    const float *cosines = row_of(t[0], row), *sines = row_of(t[1], row);
    int64_t half = t[0].width;
    FOR_VECTORS(at, count, half) {
        vec first = load(x + at, count), second = load(x + half + at, count);
        vec cosine = load(cosines + at, count), sine = load(sines + at, count) * direction;
        store(y + at, count, first * cosine - second * sine);
        store(y + half + at, count, second * cosine + first * sine);
    }
    if (size > 2 * half) memmove(y + 2 * half, x + 2 * half, 4 * (size - 2 * half));
}

PROGRAM(rotary) {
    int64_t size = t[4].last_size;
    FOR_ROWS(row, t[4]) {
        for (int side = 0; side < 2; side++) {
            for (int64_t head = 0; head < t[4 + side].width; head += size) {
                float *x = row_of(t[4 + side], row) + head, *y = row_of(t[7 + side], row) + head;
                const float *weight = t[2 + side].data;
                if (weight) normalize(x, weight, scale_of(x, size, options[0]), size, y);
                rotate(weight ? y : x, t, row, 1, size, y);
            }
        }
        if (t[6].data) memcpy(row_of(t[9], row), row_of(t[6], row), 4 * t[6].width);
    }
    return 0;
}

PROGRAM(rotary_backward) {
    int64_t size = t[4].last_size;
    FOR_ROWS(row, t[4]) {
        for (int side = 0; side < 2; side++) {
            for (int64_t head = 0; head < t[4 + side].width; head += size) {
                float *dx = row_of(t[9 + side], row) + head;
                rotate(row_of(t[4 + side], row) + head, t, row, -1, size, dx);
                if (t[2 + side].data) {
                    const float *x = row_of(t[7 + side], row) + head;
                    normalize_backward(dx, x, t[2 + side].data, scale_of(x, size, options[0]), 0, size, dx);
                }
            }
        }
        if (t[6].data) memcpy(row_of(t[11], row), row_of(t[6], row), 4 * t[6].width);
    }
    return 0;
}
