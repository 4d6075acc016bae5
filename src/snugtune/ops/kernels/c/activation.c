// activation(x) * up * mask. The kinds are numbered as in activation.py.

#include "vectors.h"

// Abramowitz and Stegun's 7.1.26, which is good to 1.5e-7.
INLINE vec normal_share(vec x, vec bell) {
    vec t = 1.0f / (1.0f + 0.2316419f * larger(x, -x));
    vec tail =
        ((((0.530702714f * t - 0.726576013f) * t + 0.710706870f) * t - 0.142248368f) * t + 0.127414796f) * t * bell;
    return where(x > 0.0f, 1.0f - tail, tail);
}

INLINE vec activated(vec x, int kind, vec *slope) {
    if (kind == 0) {
        *slope = where(x > 0.0f, all(1), all(0));
        return where(x < 0.0f, all(0), x);
    }
    if (kind == 2) {
        vec bell = exponential(-0.5f * x * x), share = normal_share(x, bell);
        *slope = share + 0.39894228f * x * bell;
        return x * share;
    }
    // The tanh form of GELU is x times the sigmoid of a cubic.
    vec cubic = kind == 3 ? 0.07135481627f * x * x : all(0);
    float linear = kind == 3 ? 1.5957691216f : 1;
    vec share = sigmoid(x * (linear + cubic));
    *slope = share + x * share * (1.0f - share) * (linear + 3.0f * cubic);
    return x * share;
}

PROGRAM(activation) {
    int kind = options[0];
    FOR_ROWS(row, t[0]) {
        const float *x = row_of(t[0], row), *up = row_of(t[1], row), *mask = row_of(t[2], row);
        float *y = row_of(t[3], row);
        FOR_VECTORS(at, count, t[0].width) {
            vec slope, value = activated(load(x + at, count), kind, &slope);
            if (up) value *= load(up + at, count);
            store(y + at, count, mask ? value * load(mask + at, count) : value);
        }
    }
    return 0;
}

PROGRAM(activation_backward) {
    int kind = options[0];
    FOR_ROWS(row, t[0]) {
        const float *x = row_of(t[0], row), *up = row_of(t[1], row), *mask = row_of(t[2], row), *dy = row_of(t[3], row);
        float *dx = row_of(t[4], row), *dup = row_of(t[5], row);
        FOR_VECTORS(at, count, t[0].width) {
            vec slope, value = activated(load(x + at, count), kind, &slope), gradient = load(dy + at, count);
            if (mask) gradient *= load(mask + at, count);
            if (up) {
                store(dup + at, count, gradient * value);
                gradient *= load(up + at, count);
            }
            store(dx + at, count, gradient * slope);
        }
    }
    return 0;
}
