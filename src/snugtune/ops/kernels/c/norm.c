#include "norm.h"

PROGRAM(norm) {
    int64_t width = t[0].width;
    FOR_ROWS(row, t[0]) {
        float *x = row_of(t[0], row), *branch = row_of(t[2], row), *total = row_of(t[5], row);
        if (branch) {
            FOR_VECTORS(at, count, width) store(total + at, count, load(x + at, count) + load(branch + at, count));
            x = total;
        }
        float scale = *row_of(t[4], row) = scale_of(x, width, options[0]);
        normalize(x, t[1].data, scale, width, row_of(t[3], row));
    }
    return 0;
}

PROGRAM(norm_backward) {
    FOR_ROWS(row, t[0]) {
        normalize_backward(row_of(t[0], row), row_of(t[1], row), t[2].data, *row_of(t[3], row), row_of(t[4], row),
                           t[0].width, row_of(t[5], row));
    }
    return 0;
}
