// Lays lists end to end as 32-bit words, a thread for each word. Lists are short, so the launch is most of the cost.
#include "faults.cuh"
#include "scan.cuh"

struct Part {
    FIELDS(Part);

    DEVICE i64 operator[](u64 at) const { return load_index(from, wide, at * stride); }
};

STRUCT(CombineParams);

DEVICE void report(const CombineParams& p, const Part& part, u32 fault, u64 at, i64 found, i64 bound) {
    p.faults.report((i64)part.batch << 8 | part.kind << 4 | fault, at, found, bound);
}

// The rules of `copy` in cpu.rs.
DEVICE i64 checked(const CombineParams& p, const Part& part, u64 at) {
    i64 found = part[at];
    i64 low = part.kind == ListKind::Lengths ? 0 : -(1ll << 31);
    i64 high = part.kind == ListKind::Lengths ? part.batch_indices : (1ll << 31) - 1;
    if (part.kind == ListKind::Offsets) {
        low = at == part.copied ? part.batch_indices : at == 0 ? 0 : clamp<i64>(part[at - 1], 0, part.batch_indices);
        high = at == 0 ? 0 : part.batch_indices;
    }
    if (found < low || found > high) {
        report(p, part, found < low ? ListFault::TooLow : ListFault::TooHigh, at, found, found < low ? low : high);
    }
    return clamp(found, low, high);
}

KERNEL(combine_lists, 1) {
    SHARED u64 warp_sums[THREADS / WARP];
    for (u64 word = grid_thread(THREADS); word < p.words; word += grid_size(THREADS)) {
        const Part& part = p.parts[last_where(0, p.count - 1, [&](u32 i) { return p.parts[i].first <= word; })];
        u64 at = word - part.first;
        part.to[at] = at < part.copied ? (u32)checked(p, part, at) + part.shift : part.filler;
    }
    for (u32 i = block_id(); i < p.count; i += block_count()) {
        const Part& part = p.parts[i];
        if (part.kind == ListKind::Offsets && part.count > part.copied && thread_id() == 0) {
            checked(p, part, part.copied);
        }
        if (part.kind != ListKind::Lengths) {
            continue;
        }
        u64 sum = 0;
        for (u64 at = thread_id(); at < part.copied; at += THREADS) {
            sum += checked(p, part, at);
        }
        sum = sum_block<THREADS>(sum, warp_sums).total;
        if (sum != part.batch_indices && thread_id() == 0) {
            report(p, part, ListFault::WrongSum, 0, sum, part.batch_indices);
        }
    }
}
