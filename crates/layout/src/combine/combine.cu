// Lays lists end to end as 32-bit words, a thread for each word. Lists are short, so the launch is most of the cost.
#include "faults.cuh"
#include "scan.cuh"

constexpr u32 THREADS = 256;
// The numbers of the kinds of list, and of the rules that `describe` knows.
constexpr u32 INDICES = 0;
constexpr u32 OFFSETS = 1;
constexpr u32 LENGTHS = 2;
constexpr u32 WEIGHTS = 3;
constexpr u32 TOO_LOW = 0;
constexpr u32 TOO_HIGH = 1;
constexpr u32 WRONG_SUM = 2;

// `Part` of mod.rs.
struct Part {
    const void* from;
    u32* to;
    u64 stride;
    u64 count;
    u64 copied;
    u64 first;
    u64 batch_indices;
    u32 kind;
    u32 wide;
    u32 batch;
    u32 shift;
    u32 filler;
    u32 unused;

    DEVICE i64 operator[](u64 at) const { return load_index(from, wide, at * stride); }
};

struct Combine {
    FaultSink faults;
    const Part* parts;
    u64 words;
    u32 count;
};

DEVICE void report(const Combine& p, const Part& part, u32 fault, u64 at, i64 found, i64 bound) {
    p.faults.report((i64)part.batch << 8 | part.kind << 4 | fault, at, found, bound);
}

// The rules of `copy` in cpu.rs.
DEVICE i64 checked(const Combine& p, const Part& part, u64 at) {
    i64 found = part[at];
    i64 low = part.kind == LENGTHS ? 0 : -(1ll << 31);
    i64 high = part.kind == LENGTHS ? part.batch_indices : (1ll << 31) - 1;
    if (part.kind == OFFSETS) {
        low = at == part.copied ? part.batch_indices : at == 0 ? 0 : clamp<i64>(part[at - 1], 0, part.batch_indices);
        high = at == 0 ? 0 : part.batch_indices;
    }
    if (found < low || found > high) {
        report(p, part, found < low ? TOO_LOW : TOO_HIGH, at, found, found < low ? low : high);
    }
    return clamp(found, low, high);
}

UNTYPED_KERNEL(combine_lists, THREADS, 1, Combine) {
    SHARED u64 warp_sums[THREADS / WARP];
    for (u64 word = grid_thread(THREADS); word < p.words; word += grid_size(THREADS)) {
        const Part& part = p.parts[last_where(0, p.count - 1, [&](u32 i) { return p.parts[i].first <= word; })];
        u64 at = word - part.first;
        part.to[at] = at < part.copied ? (u32)checked(p, part, at) + part.shift : part.filler;
    }
    for (u32 i = block_id(); i < p.count; i += block_count()) {
        const Part& part = p.parts[i];
        if (part.kind == OFFSETS && part.count > part.copied && thread_id() == 0) {
            checked(p, part, part.copied);
        }
        if (part.kind != LENGTHS) {
            continue;
        }
        u64 sum = 0;
        for (u64 at = thread_id(); at < part.copied; at += THREADS) {
            sum += checked(p, part, at);
        }
        sum = sum_block<THREADS>(sum, warp_sums).all;
        if (sum != part.batch_indices && thread_id() == 0) {
            report(p, part, WRONG_SUM, 0, sum, part.batch_indices);
        }
    }
}
