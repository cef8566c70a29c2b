// Sums of segments, and running sums of floating-point rows. Both add in a fixed order.
//
// A segment gets a group of lanes that suits the mean length, so that a warp's loads lie close together. One that is
// far longer is left to the whole block afterwards. Short segments are bound by the two loads that follow each other,
// of offsets and of values, and long ones by memory bandwidth.
#include "checks.cuh"
#include "numbers.cuh"
#include "scan.cuh"

constexpr u32 THREADS = 256;
constexpr u32 WARPS = THREADS / WARP;
constexpr u32 ITEMS = 8;
// Terms for each lane of a group, beyond which the block takes over.
constexpr u32 LONG = 128;
constexpr u32 EXCLUSIVE = 0;
constexpr u32 COMPLETE = 2;

template <class Kind> DEVICE Scanned<typename Kind::Sum> scan_sums(typename Kind::Sum sum, u64 (&of_warp)[WARPS]) {
    typedef typename Kind::Sum Sum;
    typedef typename Kind::Bits Bits;
    auto value = [](u64 bits) { return same_bits<Sum>((Bits)bits); };
    Scanned<u64> bits = scan_block<THREADS>((u64)same_bits<Bits>(sum), of_warp,
                                            [&](u64 a, u64 b) { return (u64)same_bits<Bits>(value(a) + value(b)); });
    return {value(bits.before), value(bits.all)};
}

struct Segmented {
    Checks checks;
    Ints offsets;
    const void* values;
    void* sums;
    u64 rows;
    u64 scale;
    u32 lanes;
    u32 type;
};

// The sum of every `step`th value from `at` to `end`.
template <class Kind> DEVICE typename Kind::Sum share_of(const Segmented& p, u32 type, u64 at, u64 end, u32 step) {
    typename Kind::Sum sum = 0;
    for (; at < end; at += ITEMS * step) {
        u32 left = (u32)min<u64>(end - at, ITEMS * step);
        typename Kind::Sum terms[ITEMS];
#pragma unroll
        for (u32 i = 0; i < ITEMS; ++i) {
            terms[i] = i * step < left ? Kind::load(p.values, type, at + i * step) : 0;
        }
#pragma unroll
        for (u32 i = 0; i < ITEMS; ++i) {
            sum += terms[i];
        }
    }
    return sum;
}

struct Leftovers {
    u64 of_warp[WARPS];
    u32 count;
    u8 groups[THREADS];
};

template <class Kind> DEVICE void sum_segments(const Segmented& p, u32 type, Leftovers& leftovers) {
    u32 shift = popc(p.lanes - 1);
    u32 groups = THREADS >> shift;
    u32 group = thread_id() >> shift;
    u32 rank = thread_id() & (p.lanes - 1);
    u64 count = p.offsets.len - 1;
    for (u64 first = (u64)block_id() * groups; first < count; first += (u64)block_count() * groups) {
        if (thread_id() == 0) {
            leftovers.count = 0;
        }
        sync_block();
        Span span = first + group < count ? p.checks.span(p.offsets, first + group, p.rows) : Span{0, 0};
        bool left = groups == 1 || span.size() * p.scale > LONG * p.lanes;
        if (left && rank == 0) {
            leftovers.groups[atomic_add(&leftovers.count, 1)] = (u8)group;
        }
        if (groups > 1) {
            typename Kind::Sum sum =
                left ? 0 : share_of<Kind>(p, type, span.begin * p.scale + rank, span.end * p.scale, p.lanes);
            for (u32 distance = 1; distance < p.lanes; distance *= 2) {
                sum +=
                    same_bits<typename Kind::Sum>(shuffle(same_bits<typename Kind::Bits>(sum), lane_id() ^ distance));
            }
            if (!left && rank == 0 && first + group < count) {
                Kind::store(p.sums, type, first + group, sum);
            }
        }
        sync_block();
        for (u32 i = 0; i < leftovers.count; ++i) {
            u64 segment = first + leftovers.groups[i];
            span = p.checks.span(p.offsets, segment, p.rows);
            auto sum = scan_sums<Kind>(
                           share_of<Kind>(p, type, span.begin * p.scale + thread_id(), span.end * p.scale, THREADS),
                           leftovers.of_warp)
                           .all;
            if (thread_id() == 0) {
                Kind::store(p.sums, type, segment, sum);
            }
        }
        sync_block();
    }
}

UNTYPED_KERNEL(sum_singles, THREADS, 8, Segmented) {
    SHARED Leftovers leftovers;
    sum_segments<Singles>(p, F32, leftovers);
}

UNTYPED_KERNEL(sum_integers, THREADS, 4, Segmented) {
    SHARED Leftovers leftovers;
    sum_segments<Integers>(p, p.type, leftovers);
}

UNTYPED_KERNEL(sum_other_floats, THREADS, 4, Segmented) {
    SHARED Leftovers leftovers;
    if (p.type == F64) {
        sum_segments<Doubles>(p, F64, leftovers);
    } else {
        sum_segments<Singles>(p, p.type, leftovers);
    }
}

struct Running {
    const void* values;
    void* sums;
    u64 rows;
    u64 len;
    u32 form;
    u32 type;
};

// A block walks a row, and each thread takes a run of each step.
template <class Kind> DEVICE void run_along(const Running& p, u64 row, u64 (&of_warp)[WARPS]) {
    u64 lead = p.form == COMPLETE;
    u64 sums = row * (p.len + lead) + lead;
    if (lead && thread_id() == 0) {
        Kind::store(p.sums, p.type, sums - 1, 0);
    }
    typename Kind::Sum before = 0;
    for (u64 step = 0; step < p.len; step += THREADS * ITEMS) {
        u64 first = step + thread_id() * ITEMS;
        typename Kind::Sum running[ITEMS + 1] = {};
#pragma unroll
        for (u32 i = 0; i < ITEMS; ++i) {
            running[i + 1] =
                running[i] + (first + i < p.len ? Kind::load(p.values, p.type, row * p.len + first + i) : 0);
        }
        auto runs = scan_sums<Kind>(running[ITEMS], of_warp);
#pragma unroll
        for (u32 i = 0; i < ITEMS; ++i) {
            if (first + i < p.len) {
                Kind::store(p.sums, p.type, sums + first + i,
                            before + runs.before + (p.form == EXCLUSIVE ? running[i] : running[i + 1]));
            }
        }
        before += runs.all;
    }
}

UNTYPED_KERNEL(running_floats, THREADS, 1, Running) {
    SHARED u64 of_warp[WARPS];
    for (u64 row = block_id(); row < p.rows; row += block_count()) {
        if (p.type == F64) {
            run_along<Doubles>(p, row, of_warp);
        } else {
            run_along<Singles>(p, row, of_warp);
        }
    }
}
