// Picks experts for tokens, and lists the picks by expert. Launches limit it, except for very many tokens.
//
// Sixteen lanes find a token's best experts one after another. Then a block for each expert goes through all picks,
// which needs no atomics and keeps the tokens in order.
#include "paired.cuh"
#include "scan.cuh"

constexpr u32 THREADS = 256;
constexpr u32 LANES = 16;

struct Route {
    Ints valid;
    const u8* scores;
    u32* picks;
    u32* counts;
    u32* of_expert;
    u32* of_token;
    u64 strides[2];
    u32 tokens;
    u32 experts;
    u32 top;
    u32 first;
    u32 end;
    u32 type;
};

// A number that orders as the scores do, with NaN first and then by lower expert.
DEVICE u64 rank(const Route& p, u64 token, u32 expert) {
    float score = load_floats<4>(p.scores + (token * p.strides[0] + expert * p.strides[1]) * size_of(p.type), p.type,
                                 false, 1)[0] +
                  0.0f;
    u32 bits = as_bits(score);
    return (u64)(score != score ? 0 : bits ^ ((u32)((i32)bits >> 31) | 1u << 31)) << 32 | ~expert;
}

UNTYPED_KERNEL(pick_experts, THREADS, 1, Route) {
    Group group = Group::apart(LANES);
    for (u64 token = grid_thread(THREADS) / LANES; token < valid_count(p.valid, p.tokens);
         token += grid_size(THREADS) / LANES) {
        u64 taken = ~0ull;
        for (u32 k = 0; k < p.top; ++k) {
            u64 best = 0;
            for (u32 expert = group.rank(); expert < p.experts; expert += LANES) {
                if (u64 own = rank(p, token, expert); own < taken) {
                    best = max(best, own);
                }
            }
            for (u32 distance = 1; distance < LANES; distance *= 2) {
                best = max(best, (u64)shfl_xor(group.among, (u32)(best >> 32), distance) << 32 |
                                     shfl_xor(group.among, (u32)best, distance));
            }
            if (group.rank() == 0) {
                p.picks[token * p.top + k] = ~(u32)best;
            }
            taken = best;
        }
    }
}

// The block after the last expert's writes the totals, and the rest of the lists.
UNTYPED_KERNEL(list_picks, THREADS, 1, Route) {
    SHARED u64 of_warp[THREADS / WARP];
    u32 picks = (u32)valid_count(p.valid, p.tokens) * p.top;
    u32 share = (picks + THREADS - 1) / THREADS;
    u32 begin = min(thread_id() * share, picks);
    u32 end = min(begin + share, picks);
    for (u32 expert = block_id(); expert <= p.experts; expert += block_count()) {
        bool is_kept = expert >= p.first && expert < p.end;
        u32 own = 0;
        u32 earlier = 0;
        for (u32 at = begin; at < end && (is_kept || expert == p.experts); ++at) {
            own += p.picks[at] == expert;
            earlier += p.picks[at] >= p.first && p.picks[at] < min(expert, p.end);
        }
        Scanned<u64> sums = sum_block<THREADS>((u64)earlier << 32 | own, of_warp);
        u32 start = (u32)(sums.all >> 32);
        u32 next = start + (u32)sums.before;
        for (u32 at = begin; at < end && own > 0; ++at) {
            if (p.picks[at] == expert) {
                p.of_expert[next] = expert - p.first;
                p.of_token[next++] = at / p.top;
            }
        }
        if (thread_id() == 0) {
            p.counts[expert] = expert < p.experts ? (u32)sums.all : p.tokens;
        }
        if (expert < p.experts) {
            continue;
        }
        if (thread_id() == 0) {
            p.counts[expert + 1] = start;
        }
        for (u32 at = start + thread_id(); at < p.tokens * p.top; at += THREADS) {
            p.of_expert[at] = p.of_token[at] = 0;
        }
    }
}
