// Attention over flat tokens, by blocks that never leave the cache. attention.py describes the arguments.
//
// A block of scores has a row for each key, and its queries side by side in vectors, so that a softmax needs no sums
// across a vector. A task is one head of one example.

#include "product.h"

#define QUERIES (TILE_VECTORS * LANES)
#define KEYS 64
#define HIDDEN (-1e30f)

enum { Q, K, V, EXAMPLES, KEY_ROWS, BIAS, MASK, FIRST_OTHER };

typedef struct {
    int64_t first_query, queries, first_key, keys;
} Example;

typedef struct {
    const Tensor *t;
    float scale;
    int is_causal, window;
    // Of a head, and of its copies here, which are padded with zeros.
    int64_t size, room, heads, most_keys;
    Example example;
    int64_t head, key_head;
    const int64_t *key_rows;
    // Blocks, and then the example's own keys and values with their gradients.
    float *memory, *q_T, *scores, *sums_T, *q, *dout, *dout_T, *dscores, *bias, *k, *v, *dk, *dv;
} Task;

static Task new_task(const Tensor *t, const double *options, int is_backward) {
    Task task = {t, options[0], options[1], options[2], t[Q].last_size, (t[Q].last_size + 15) / 16 * 16};
    task.heads = t[Q].width / task.size;
    task.most_keys = ((int64_t)options[3] + 15) / 16 * 16;
    int64_t block = QUERIES * MAX(task.room, KEYS), bias = (t[BIAS].width + 3 * QUERIES) / 16 * 16;
    int64_t keys = task.most_keys * task.room;
    float *at = task.memory = aligned_alloc(64, 4 * (7 * block + bias + (is_backward ? 4 : 2) * keys));
    if (!at) return task;
    float **blocks[] = {&task.q_T, &task.scores, &task.sums_T, &task.q, &task.dout, &task.dout_T, &task.dscores};
    for (int n = 0; n < 7; n++, at += block) *blocks[n] = at;
    task.bias = memset(at, 0, 4 * bias);
    task.k = at + bias, task.v = task.k + keys, task.dk = task.v + keys, task.dv = task.dk + keys;
    return task;
}

// A head is a small piece of each row, so the processor cannot foresee the next task's reads by itself.
INLINE void fetch_next_head(const Task *task, const float *place) { __builtin_prefetch(place + task->size, 0, 2); }

INLINE void copy_padded(const Task *task, const float *from, float *to) {
    FOR_VECTORS(at, count, task->room) {
        if (from) fetch_next_head(task, from + at);
        *(vec *)(to + at) = from && at < task->size ? load(from + at, task->size - at) : all(0);
    }
}

static void begin(Task *task, int64_t number) {
    const Tensor *t = task->t;
    Example example = task->example = ((const Example *)t[EXAMPLES].data)[number / task->heads];
    task->head = number % task->heads;
    task->key_head = task->head / (t[Q].width / t[K].width);
    task->key_rows = (const int64_t *)t[KEY_ROWS].data + example.first_key;
    for (int64_t key = 0; key < (example.keys + TILE_ROWS - 1) / TILE_ROWS * TILE_ROWS; key++) {
        for (int side = K; side <= V; side++) {
            const float *from =
                key < example.keys ? row_of(t[side], task->key_rows[key]) + task->key_head * task->size : 0;
            copy_padded(task, from, (side == K ? task->k : task->v) + key * task->room);
        }
    }
    // Reversed, so that it runs along the queries.
    const float *bias = row_of(t[BIAS], task->head % MAX(1, t[BIAS].rows));
    int64_t zero = t[BIAS].width / 2;
    for (int64_t back = 1 - example.keys; bias && back < example.keys; back++)
        task->bias[zero + back] = bias[zero - back];
}

INLINE float *head_of(const Task *task, Tensor tensor, int64_t query) {
    return row_of(tensor, task->example.first_query + query) + task->head * task->size;
}

// This head of a block of queries, as rows if `rows` is given, and always transposed.
static void take(const Task *task, Tensor from, int64_t first, int count, float factor, float *rows,
                 float *transposed) {
    for (int start = 0; start < count; start += LANES) {
        FOR_VECTORS(at, left, task->room) {
            vec square[LANES];
#pragma GCC unroll 16
            for (int n = 0; n < LANES; n++) {
                const float *x = head_of(task, from, first + MIN(start + n, count - 1)) + at;
                fetch_next_head(task, x);
                square[n] = start + n < count && at < task->size ? load(x, task->size - at) * factor : all(0);
                if (rows) *(vec *)(rows + (start + n) * task->room + at) = square[n];
            }
            transpose(square);
#pragma GCC unroll 16
            for (int n = 0; n < LANES; n++) *(vec *)(transposed + (at + n) * QUERIES + start) = square[n];
        }
    }
}

static void give(const Task *task, const float *transposed, const float *factors, int64_t first, int count, Tensor to) {
    for (int start = 0; start < count; start += LANES) {
        FOR_VECTORS(at, left, task->size) {
            vec square[LANES];
#pragma GCC unroll 16
            for (int n = 0; n < LANES; n++)
                square[n] = *(vec *)(transposed + (at + n) * QUERIES + start) * *(vec *)(factors + start);
            transpose(square);
            for (int n = 0; n < MIN(LANES, count - start); n++) {
                float *y = head_of(task, to, first + start + n) + at;
                fetch_next_head(task, y);
                store(y, left, square[n]);
            }
        }
    }
}

// Under causal attention, the queries are an example's last tokens.
INLINE int64_t position_of(const Task *task, int64_t query) {
    return query + (task->is_causal ? task->example.keys - task->example.queries : 0);
}

static void seen_keys(const Task *task, int64_t first, int count, int64_t *start, int64_t *end) {
    int64_t position = position_of(task, first);
    *start = task->window ? MAX(0, position - task->window + 1) / TILE_ROWS * TILE_ROWS : 0;
    *end = task->is_causal ? position + count : task->example.keys;
}

// A vector of scores with its bias, or `HIDDEN` where a query does not see the key.
INLINE vec score(const Task *task, vec raw, int64_t key, int64_t query) {
    int64_t back = position_of(task, query) - key;
    if (task->t[BIAS].data) raw += *(vec *)(task->bias + task->t[BIAS].width / 2 + back);
    if (task->is_causal && back < 0) raw = where(lane_numbers() + (float)back < 0.0f, all(HIDDEN), raw);
    if (task->window) raw = where(lane_numbers() + (float)back >= (float)task->window, all(HIDDEN), raw);
    return raw;
}

INLINE vec dropped(const Task *task, vec x, int64_t key, int64_t query) {
    const Tensor *t = task->t;
    return t[MASK].data ? x * *(vec *)(row_of(t[MASK], task->head * t[K].rows + task->key_rows[key]) + query) : x;
}

static void forward(const Task *task, int64_t first, int count, Tensor out, Tensor log_sums) {
    float tops[QUERIES], totals[QUERIES] = {0};
    int64_t start, end, room = task->room;
    for (int query = 0; query < QUERIES; query++) tops[query] = HIDDEN / 2;
    take(task, task->t[Q], first, count, task->scale, 0, task->q_T);
    seen_keys(task, first, count, &start, &end);
    for (int64_t block = start; block < end; block += KEYS) {
        int keys = MIN(KEYS, end - block);
        product((Left){task->k + block * room, room, 1}, task->q_T, QUERIES, task->scores, QUERIES, keys, room, count,
                0);
        for (int lane = 0; lane < count; lane += LANES) {
            vec *scores = (vec *)(task->scores + lane), earlier = *(vec *)(tops + lane), top = earlier, total = {0};
            for (int key = 0; key < keys; key++) {
                scores[key * TILE_VECTORS] = score(task, scores[key * TILE_VECTORS], block + key, first + lane);
                top = larger(top, scores[key * TILE_VECTORS]);
            }
            for (int key = 0; key < keys; key++) {
                vec weight = exponential(scores[key * TILE_VECTORS] - top);
                total += weight;
                scores[key * TILE_VECTORS] = dropped(task, weight, block + key, first + lane);
            }
            vec decay = exponential(earlier - top);
            *(vec *)(tops + lane) = top;
            *(vec *)(totals + lane) = *(vec *)(totals + lane) * decay + total;
            for (int64_t at = 0; block > start && at < room; at++)
                *(vec *)(task->sums_T + at * QUERIES + lane) *= decay;
        }
        product((Left){task->v + block * room, 1, room}, task->scores, QUERIES, task->sums_T, QUERIES, room, keys,
                count, block > start);
    }
    for (int query = 0; query < count; query++) {
        row_of(log_sums, task->example.first_query + first + query)[task->head] = tops[query] + logf(totals[query]);
        totals[query] = 1 / totals[query];
    }
    give(task, task->sums_T, totals, first, count, out);
}

static void backward(const Task *task, int64_t first, int count, const Tensor *others) {
    Tensor out = others[0], log_sums = others[1], dout = others[2], dq = others[3];
    float sums[QUERIES], alongs[QUERIES] = {0}, scales[QUERIES];
    int64_t start, end, room = task->room;
    take(task, task->t[Q], first, count, task->scale, task->q, task->q_T);
    take(task, dout, first, count, 1, task->dout, task->dout_T);
    for (int query = 0; query < QUERIES; query++) sums[query] = -HIDDEN, scales[query] = task->scale;
    for (int query = 0; query < count; query++) {
        int64_t row = task->example.first_query + first + query;
        const float *mixed = head_of(task, out, first + query);
        vec products = {0};
        FOR_VECTORS(at, left, task->size) {
            fetch_next_head(task, mixed + at);
            products += load(mixed + at, left) * *(vec *)(task->dout + query * room + at);
        }
        sums[query] = row_of(log_sums, row)[task->head], alongs[query] = sum_of(products);
    }
    seen_keys(task, first, count, &start, &end);
    for (int64_t block = start; block < end; block += KEYS) {
        int keys = MIN(KEYS, end - block);
        const float *k = task->k + block * room, *v = task->v + block * room;
        product((Left){k, room, 1}, task->q_T, QUERIES, task->scores, QUERIES, keys, room, count, 0);
        product((Left){v, room, 1}, task->dout_T, QUERIES, task->dscores, QUERIES, keys, room, count, 0);
        for (int key = 0; key < keys; key++) {
            for (int lane = 0; lane < count; lane += LANES) {
                vec *scores = (vec *)(task->scores + key * QUERIES + lane);
                vec *dscores = (vec *)(task->dscores + key * QUERIES + lane);
                vec weight = exponential(score(task, *scores, block + key, first + lane) - *(vec *)(sums + lane));
                *scores = dropped(task, weight, block + key, first + lane);
                *dscores = *scores * *dscores - weight * *(vec *)(alongs + lane);
            }
        }
        // The last tile has rows beyond `keys`, which must add nothing.
        int whole = (keys + TILE_ROWS - 1) / TILE_ROWS * TILE_ROWS;
        memset(task->scores + keys * QUERIES, 0, 4 * (whole - keys) * QUERIES);
        memset(task->dscores + keys * QUERIES, 0, 4 * (whole - keys) * QUERIES);
        product((Left){task->scores, QUERIES, 1}, task->dout, room, task->dv + block * room, room, keys, count, room,
                1);
        product((Left){task->dscores, QUERIES, 1}, task->q, room, task->dk + block * room, room, keys, count, room, 1);
        product((Left){k, 1, room}, task->dscores, QUERIES, task->sums_T, QUERIES, room, keys, count, block > start);
    }
    give(task, task->sums_T, scales, first, count, dq);
}

static void all_backward(Task *task, int64_t number) {
    begin(task, number);
    int64_t bytes = 4 * MIN(task->example.keys + TILE_ROWS, task->most_keys) * task->room;
    memset(task->dk, 0, bytes), memset(task->dv, 0, bytes);
    for (int64_t first = 0; first < task->example.queries; first += QUERIES)
        backward(task, first, MIN(QUERIES, task->example.queries - first), task->t + FIRST_OTHER);
}

static void give_keys(const Task *task, int adds) {
    for (int64_t key = 0; key < task->example.keys; key++) {
        for (int side = 0; side < 2; side++) {
            float *to = row_of(task->t[FIRST_OTHER + 4 + side], task->key_rows[key]) + task->key_head * task->size;
            const float *from = (side ? task->dv : task->dk) + key * task->room;
            FOR_VECTORS(at, count, task->size) {
                fetch_next_head(task, to + at);
                store(to + at, count, *(const vec *)(from + at) + (adds ? load(to + at, count) : all(0)));
            }
        }
    }
}

// With examples enough for every thread, each takes whole ones, whose heads lie side by side.
static int tasks_at_once(const Task *task, int threads) {
    return task->t[EXAMPLES].rows >= 4 * threads ? task->heads : 1;
}

PROGRAM(attention) {
    int has_failed = 0;
#pragma omp parallel num_threads(threads) reduction(| : has_failed)
    {
        Task task = new_task(t, options, 0);
#pragma omp for schedule(dynamic, tasks_at_once(&task, threads))
        for (int64_t number = 0; number < t[EXAMPLES].rows * task.heads; number++) {
            if ((has_failed = !task.memory)) continue;
            begin(&task, number);
            for (int64_t first = 0; first < task.example.queries; first += QUERIES)
                forward(&task, first, MIN(QUERIES, task.example.queries - first), t[FIRST_OTHER], t[FIRST_OTHER + 1]);
        }
        free(task.memory);
    }
    return has_failed ? OUT_OF_MEMORY : 0;
}

PROGRAM(attention_backward) {
    int has_failed = 0, shares_keys = t[Q].width > t[K].width || t[KEY_ROWS].rows > t[K].rows;
#pragma omp parallel num_threads(threads) reduction(| : has_failed)
    {
        Task task = new_task(t, options, 1);
        int64_t tasks = t[EXAMPLES].rows * task.heads;
        if (shares_keys) {
#pragma omp for
            for (int64_t row = 0; row < t[K].rows; row++)
                for (int side = 4; side < 6; side++) memset(row_of(t[FIRST_OTHER + side], row), 0, 4 * t[K].width);
            // The tasks add to a shared key in their own order, so that the sum does not depend on the threads.
#pragma omp for ordered schedule(dynamic)
            for (int64_t number = 0; number < tasks; number++) {
                if ((has_failed = !task.memory)) continue;
                all_backward(&task, number);
#pragma omp ordered
                give_keys(&task, 1);
            }
        } else {
#pragma omp for schedule(dynamic, tasks_at_once(&task, threads))
            for (int64_t number = 0; number < tasks; number++) {
                if ((has_failed = !task.memory)) continue;
                all_backward(&task, number);
                give_keys(&task, 0);
            }
        }
        free(task.memory);
    }
    return has_failed ? OUT_OF_MEMORY : 0;
}
