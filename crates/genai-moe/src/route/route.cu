// Top-k routing, with the choices listed by expert. Launch latency limits it, except for very many tokens.
//
// Sixteen lanes find a token's best experts one after another. Then a block for each expert goes through all choices,
// which needs no atomics and keeps the tokens in order.
#include "indexed.cuh"
#include "scan.cuh"

STRUCT(RouteParams);

// A number that orders as the scores do, with NaN lowest. Of equal scores, the lower expert's is the higher.
DEVICE u64 sort_key(const RouteParams& p, u64 token, u32 expert) {
    float score = load_floats<4>(p.scores + (token * p.token_stride + expert * p.expert_stride) * size_of(p.dtype),
                                 p.dtype, false, 1)[0] +
                  0.0f;
    u32 bits = as_bits(score);
    return (u64)(score != score ? 0 : bits ^ ((u32)((i32)bits >> 31) | 1u << 31)) << 32 | ~expert;
}

KERNEL(select_top_k, 1) {
    Group group = Group::apart(LANES_PER_TOKEN);
    for (u64 token = grid_thread(THREADS) / LANES_PER_TOKEN; token < valid_count(p.valid, p.tokens);
         token += grid_size(THREADS) / LANES_PER_TOKEN) {
        u64 previous_best = ~0ull;
        for (u32 k = 0; k < p.top_k; ++k) {
            u64 best = 0;
            for (u32 expert = group.rank(); expert < p.experts; expert += LANES_PER_TOKEN) {
                if (u64 own = sort_key(p, token, expert); own < previous_best) {
                    best = max(best, own);
                }
            }
            for (u32 distance = 1; distance < LANES_PER_TOKEN; distance *= 2) {
                best = max(best, (u64)shfl_xor(group.among, (u32)(best >> 32), distance) << 32 |
                                     shfl_xor(group.among, (u32)best, distance));
            }
            if (group.rank() == 0) {
                p.choices[token * p.top_k + k] = ~(u32)best;
            }
            previous_best = best;
        }
    }
}

// The block after the last expert's writes the totals, and the rest of the lists.
KERNEL(list_by_expert, 1) {
    SHARED u64 warp_sums[THREADS / WARP];
    u32 choices = (u32)valid_count(p.valid, p.tokens) * p.top_k;
    u32 per_thread = (choices + THREADS - 1) / THREADS;
    u32 begin = min(thread_id() * per_thread, choices);
    u32 end = min(begin + per_thread, choices);
    for (u32 expert = block_id(); expert <= p.experts; expert += block_count()) {
        bool is_kept = expert >= p.first_kept && expert < p.end_kept;
        u32 own = 0;
        u32 earlier = 0;
        for (u32 at = begin; at < end && (is_kept || expert == p.experts); ++at) {
            own += p.choices[at] == expert;
            earlier += p.choices[at] >= p.first_kept && p.choices[at] < min(expert, p.end_kept);
        }
        // One scan sums both counts.
        BlockScan<u64> sums = sum_block<THREADS>((u64)earlier << 32 | own, warp_sums);
        u32 start = (u32)(sums.total >> 32);
        u32 next = start + (u32)sums.exclusive;
        for (u32 at = begin; at < end && own > 0; ++at) {
            if (p.choices[at] == expert) {
                p.expert_indices[next] = expert - p.first_kept;
                p.token_indices[next] = at / p.top_k;
                ++next;
            }
        }
        if (thread_id() == 0) {
            p.counts[expert] = expert < p.experts ? (u32)sums.total : p.tokens;
        }
        if (expert < p.experts) {
            continue;
        }
        if (thread_id() == 0) {
            p.counts[expert + 1] = start;
        }
        for (u32 at = start + thread_id(); at < p.tokens * p.top_k; at += THREADS) {
            p.token_indices[at] = 0;
            p.expert_indices[at] = 0;
        }
    }
}
