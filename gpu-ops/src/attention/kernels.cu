// Attention on tensor cores, after FlashAttention-2 (Dao, 2023).
//
// A block owns 64 tokens of one head, and streams the other side's tokens past them in tiles. Several
// blocks share a multiprocessor, so one's softmax runs beside another's products. The backward pass is
// two kernels, one owning queries and one owning keys, so that no sum needs atomics and every run gives
// the same bits.

#include "tiles.cuh"

// `Problem` in problem.rs.
struct Strides { u32 start, batch, token, head; };
struct Problem {
    Strides q, k, v, out, d_out, dq, dk, dv;
    int batch, queries, keys, heads, group, size, causal;
    float scale;
};

constexpr float LOG2_E = 1.4426950408889634f;
#define KERNEL(blocks) extern "C" __global__ void __launch_bounds__(THREADS, PANELS == 1 ? blocks : 2)
#define MINUS_INFINITY __uint_as_float(0xff800000)

FN u32 shared_memory() {
    extern __shared__ __align__(1024) char bytes[];
    return __cvta_generic_to_shared(bytes);
}

FN float exp2_fast(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

FN int tiles_for(int tokens) { return (tokens + 63) / 64; }

// How many keys a query sees.
FN int seen(const Problem& p, int query) {
    return p.causal ? max(min(query + 1 - p.queries, 0) + p.keys, 0) : p.keys;
}

// What a block owns: one head of one sequence, from the token `first` on.
struct Duty {
    int sequence, head, first;

    // Under a causal mask the blocks differ in length, and the longest should start first. Doing that
    // for a few heads at a time keeps their tiles in the L2 cache.
    FN Duty(const Problem& p, int heads, int tokens, bool last_is_longest) {
        constexpr u32 SECTION = 48;
        const u32 blocks = tiles_for(tokens), before = blockIdx.x / blocks / SECTION * SECTION;
        const u32 width = min(SECTION, p.batch * heads - before), at = blockIdx.x - before * blocks;
        sequence = (before + at % width) / heads;
        head = (before + at % width) % heads;
        first = 64 * (last_is_longest ? blocks - 1 - at / width : at / width);
    }

    template <class Half>
    FN Matrix<Half> matrix(const Problem& p, Half* data, Strides s, int head, int tokens) const {
        return {data + (s.start + sequence * s.batch + head * s.head), s.token, tokens, p.size};
    }
};

// Calls `work(step, stage)` for each step, while `fetch` fills the other stage for the next.
template <class Fetch, class Work> FN void pipeline(int steps, Fetch fetch, Work work) {
    if (steps > 0) fetch(0, 0);
    finish_copies();
    for (int step = 0; step < steps; step++) {
        const bool more = step + 1 < steps;
        if (more) fetch(step + 1, (step + 1) % 2);
        work(step, step % 2);
        if (more) finish_copies();
    }
}

// For the scores of the queries from `query` on, and the keys from `key` on.
FN void hide_unseen_keys(Sums& scores, const Problem& p, int query, int key) {
    if (key + 64 <= seen(p, query)) return;
    const int limits[2] = {seen(p, query + row_of(0)) - key, seen(p, query + row_of(1)) - key};
    UNROLLED(i, 32) if (column_of(i) >= limits[side(i)]) scores.at[i] = MINUS_INFINITY;
}

// `log_sums` is empty if it is not wanted. Shared memory: 5 tiles.
KERNEL(4)
attention(const Problem p, const u16* q, const u16* k, const u16* v, u16* out, float* log_sums, size_t wanted) {
    const Duty duty(p, p.heads, p.queries, true);
    const auto keys = duty.matrix(p, k, p.k, duty.head / p.group, p.keys);
    const auto values = duty.matrix(p, v, p.v, duty.head / p.group, p.keys);
    const u32 queries = shared_memory(), stages = queries + TILE;
    const int first = duty.first;
    const float scale = p.scale * LOG2_E;
    duty.matrix(p, q, p.q, duty.head, p.queries).load(queries, first);

    Sums mixed[PANELS] = {};
    // For each side: the largest scaled score so far, and this thread's part of the weights' sum.
    float top[2] = {MINUS_INFINITY, MINUS_INFINITY}, sum[2] = {};
    const auto fetch = [&](int step, int stage) {
        keys.load(stages + 2 * stage * TILE, 64 * step);
        values.load(stages + (2 * stage + 1) * TILE, 64 * step);
    };
    pipeline(tiles_for(seen(p, first + 63)), fetch, [&](int step, int stage) {
        Sums scores;
        start_scores(scores, queries, stages + 2 * stage * TILE);
        finish<0>(scores);
        hide_unseen_keys(scores, p, first, 64 * step);

        float most[2] = {MINUS_INFINITY, MINUS_INFINITY}, base[2], shrink[2];
        UNROLLED(i, 32) most[side(i)] = fmaxf(most[side(i)], scores.at[i]);
        UNROLLED(s, 2) {
            const float next = fmaxf(top[s], row_max(most[s]) * scale);
            base[s] = next == MINUS_INFINITY ? 0 : next;
            shrink[s] = exp2_fast(top[s] - base[s]);
            top[s] = next;
            sum[s] *= shrink[s];
        }
        UNROLLED(i, 32) {
            scores.at[i] = exp2_fast(scores.at[i] * scale - base[side(i)]);
            sum[side(i)] += scores.at[i];
            UNROLLED(panel, PANELS) mixed[panel].at[i] *= shrink[side(i)];
        }
        start_mixing(mixed, rounded(scores), stages + (2 * stage + 1) * TILE);
        finish<0>(mixed);
    });

    float share[2];
    UNROLLED(s, 2) {
        const float all = row_sum(sum[s]);
        const int query = first + row_of(s);
        share[s] = all == 0 ? 0 : __frcp_rn(all);
        if (wanted && query < p.queries && lane() % 4 == 0) {
            log_sums[u64(duty.sequence * p.heads + duty.head) * p.queries + query] = (top[s] + __log2f(all)) / LOG2_E;
        }
    }
    duty.matrix(p, out, p.out, duty.head, p.queries).store(queries, first, mixed, share[0], share[1]);
}

// Also leaves two numbers for each query in `rows`, whose heads are padded to whole tiles: its log sum
// in base 2, and the mean gradient of its weights. Shared memory: 6 tiles.
KERNEL(4)
attention_dq(const Problem p, const u16* q, const u16* k, const u16* v, const u16* out, const u16* d_out,
             const float* log_sums, float2* rows, u16* dq) {
    const Duty duty(p, p.heads, p.queries, true);
    const auto keys = duty.matrix(p, k, p.k, duty.head / p.group, p.keys);
    const auto values = duty.matrix(p, v, p.v, duty.head / p.group, p.keys);
    const auto results = duty.matrix(p, out, p.out, duty.head, p.queries);
    const auto gradients = duty.matrix(p, d_out, p.d_out, duty.head, p.queries);
    const u32 queries = shared_memory(), d_outs = queries + TILE, stages = d_outs + TILE;
    const int first = duty.first;
    const u64 head = duty.sequence * p.heads + duty.head;
    const float scale = p.scale * LOG2_E;
    duty.matrix(p, q, p.q, duty.head, p.queries).load(queries, first);
    gradients.load(d_outs, first);

    float base[2], mean[2];
    UNROLLED(s, 2) {
        const int query = first + row_of(s);
        float sum = 0;
        UNROLLED(turn, 2 * PANELS) {
            const int chunk = 4 * turn + lane() % 4;
            const Chunk a = results.read(query, chunk), b = gradients.read(query, chunk);
            UNROLLED(i, 8) sum += widen(a.numbers[i]) * widen(b.numbers[i]);
        }
        base[s] = query < p.queries && seen(p, query) > 0 ? log_sums[head * p.queries + query] * LOG2_E : 0;
        mean[s] = row_sum(sum);
    }
    UNROLLED(s, 2) if (lane() % 4 == 0) {
        rows[head * 64 * tiles_for(p.queries) + first + row_of(s)] = {base[s], mean[s]};
    }

    Sums mixed[PANELS] = {};
    const auto fetch = [&](int step, int stage) {
        keys.load(stages + 2 * stage * TILE, 64 * step);
        values.load(stages + (2 * stage + 1) * TILE, 64 * step);
    };
    pipeline(tiles_for(seen(p, first + 63)), fetch, [&](int step, int stage) {
        Sums scores, d_weights;
        start_scores(scores, queries, stages + 2 * stage * TILE);
        start_scores(d_weights, d_outs, stages + (2 * stage + 1) * TILE);
        finish<1>(scores);
        hide_unseen_keys(scores, p, first, 64 * step);
        UNROLLED(i, 32) scores.at[i] = exp2_fast(scores.at[i] * scale - base[side(i)]);
        finish<0>(d_weights);
        UNROLLED(i, 32) scores.at[i] *= d_weights.at[i] - mean[side(i)];
        start_mixing(mixed, rounded(scores), stages + 2 * stage * TILE);
        finish<0>(mixed);
    });
    duty.matrix(p, dq, p.dq, duty.head, p.queries).store(queries, first, mixed, p.scale, p.scale);
}

// Its scores have a row for each key. Queries past the last are zeros, which add nothing. If `dv` is
// empty, those gradients lie in `dk` too. Shared memory: 6 tiles, and 1 KiB.
KERNEL(3)
attention_dkv(const Problem p, const u16* q, const u16* k, const u16* v, const u16* d_out, const float2* rows,
              u16* dk, u16* dv, size_t separate) {
    const Duty duty(p, p.heads / p.group, p.keys, false);
    const u32 keys = shared_memory(), values = keys + TILE, stages = values + TILE;
    const u32 staged_rows = stages + 4 * TILE;
    const int first = duty.first, tiles = tiles_for(p.queries);
    const float scale = p.scale * LOG2_E;
    duty.matrix(p, k, p.k, duty.head, p.keys).load(keys, first);
    duty.matrix(p, v, p.v, duty.head, p.keys).load(values, first);

    // The first query that sees a key. It is negative if all do.
    const auto first_to_see = [&](int key) { return p.causal ? key + p.queries - p.keys : -1; };
    const int first_tile = max(first_to_see(first), 0) / 64;
    Sums d_keys[PANELS] = {}, d_values[PANELS] = {};
    for (int head = duty.head * p.group; head < (duty.head + 1) * p.group; head++) {
        const auto queries = duty.matrix(p, q, p.q, head, p.queries);
        const auto gradients = duty.matrix(p, d_out, p.d_out, head, p.queries);
        const float2* my_rows = rows + u64(duty.sequence * p.heads + head) * 64 * tiles;
        const auto fetch = [&](int step, int stage) {
            const int query = 64 * (first_tile + step);
            queries.load(stages + 2 * stage * TILE, query);
            gradients.load(stages + (2 * stage + 1) * TILE, query);
            if (threadIdx.x < 32) start_copy(staged_rows + 512 * stage + 16 * lane(), my_rows + query + 2 * lane(), true);
        };
        pipeline(tiles - first_tile, fetch, [&](int step, int stage) {
            const int query = 64 * (first_tile + step);
            Sums scores, d_weights;
            start_scores(scores, keys, stages + 2 * stage * TILE);
            start_scores(d_weights, values, stages + (2 * stage + 1) * TILE);
            finish<1>(scores);
            if (query < first_to_see(first + 63)) {
                const int limits[2] = {first_to_see(first + row_of(0)) - query, first_to_see(first + row_of(1)) - query};
                UNROLLED(i, 32) if (column_of(i) < limits[side(i)]) scores.at[i] = MINUS_INFINITY;
            }
            float means[16];
            UNROLLED(j, 8) {
                const uint4 two = load_shared(staged_rows + 512 * stage + 8 * column_of(4 * j));
                UNROLLED(i, 4) {
                    float& score = scores.at[4 * j + i];
                    score = exp2_fast(score * scale - __uint_as_float(i % 2 ? two.z : two.x));
                }
                means[2 * j] = __uint_as_float(two.y);
                means[2 * j + 1] = __uint_as_float(two.w);
            }
            finish<0>(d_weights);
            UNROLLED(i, 32) d_weights.at[i] = scores.at[i] * (d_weights.at[i] - means[i / 4 * 2 + i % 2]);
            const Halves weights = rounded(scores), d_scores = rounded(d_weights);
            start_mixing(d_values, weights, stages + (2 * stage + 1) * TILE);
            start_mixing(d_keys, d_scores, stages + 2 * stage * TILE);
            finish<0>(d_values);
            finish<0>(d_keys);
        });
        __syncthreads();
    }
    duty.matrix(p, dk, p.dk, duty.head, p.keys).store(keys, first, d_keys, p.scale, p.scale);
    duty.matrix(p, separate ? dv : dk, p.dv, duty.head, p.keys).store(values, first, d_values, 1, 1);
}
