// Cross-entropy that leaves the gradient of the logits in their place. A row stays in the cache for all three passes.

#include "vectors.h"

// A plain sum of so many numbers would lose the small ones.
#define SUMMED_AT_ONCE 1024

INLINE vec capped(vec logits, float cap) { return cap ? cap * (2.0f * sigmoid(logits * (2 / cap)) - 1.0f) : logits; }

INLINE int64_t label_of(Tensor labels, int64_t row) { return ((const int64_t *)labels.data)[row * labels.stride]; }

PROGRAM(cross_entropy) {
    float smoothing = options[0], cap = options[1];
    int64_t words = t[1].width;
    for (int64_t row = 0; row < t[1].rows; row++)
        if (label_of(t[0], row) < 0 || label_of(t[0], row) >= words) return BAD_INDEX;
    FOR_ROWS(row, t[1]) {
        float *logits = row_of(t[1], row), top = -INFINITY;
        int64_t label = label_of(t[0], row);
        vec tops = all(top);
        FOR_VECTORS(at, count, words) {
            vec values = capped(load(logits + at, count), cap);
            if (cap) store(logits + at, count, values);
            tops = larger(tops, where(lane_numbers() < (float)count, values, tops));
        }
        for (int lane = 0; lane < LANES; lane++) top = MAX(top, tops[lane]);

        double total = 0, sum = 0;
        for (int64_t start = 0; start < words; start += SUMMED_AT_ONCE) {
            vec totals = {0}, sums = {0};
            FOR_VECTORS(at, count, MIN(SUMMED_AT_ONCE, words - start)) {
                vec values = load(logits + start + at, count);
                totals += where(lane_numbers() < (float)count, exponential(values - top), all(0));
                sums += values;
            }
            total += sum_of(totals);
            sum += smoothing ? sum_of(sums) : 0;
        }
        float picked = logits[label], share = 1 / total;
        *row_of(t[2], row) = log(total) + top - (1.0 - smoothing) * picked - smoothing * sum / words;

        FOR_VECTORS(at, count, words) {
            vec values = load(logits + at, count), gradient = exponential(values - top) * share - smoothing / words;
            store(logits + at, count, cap ? gradient * (1.0f - values * values / (cap * cap)) : gradient);
        }
        logits[label] -= (1 - smoothing) * (cap ? 1 - picked * picked / (cap * cap) : 1);
    }
    return 0;
}
