// The RMS norm of one row, which the norm and the rotation both use.

#pragma once
#include "vectors.h"

INLINE float scale_of(const float *x, int64_t width, float epsilon) {
    vec squares = {0};
    FOR_VECTORS(at, count, width) squares += load(x + at, count) * load(x + at, count);
    return 1 / sqrtf(sum_of(squares) / width + epsilon);
}

INLINE void normalize(const float *x, const float *weight, float scale, int64_t width, float *y) {
    FOR_VECTORS(at, count, width) store(y + at, count, load(x + at, count) * scale * load(weight + at, count));
}

// `dstream` is added if it is given, and `dx` may be `dy`.
INLINE void normalize_backward(const float *dy, const float *x, const float *weight, float scale, const float *dstream,
                               int64_t width, float *dx) {
    vec products = {0};
    FOR_VECTORS(at, count, width) products += load(dy + at, count) * load(weight + at, count) * load(x + at, count);
    float along = sum_of(products) * scale * scale / width;
    FOR_VECTORS(at, count, width) {
        vec gradient = (load(dy + at, count) * load(weight + at, count) - load(x + at, count) * along) * scale;
        store(dx + at, count, dstream ? gradient + load(dstream + at, count) : gradient);
    }
}
