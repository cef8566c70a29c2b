// Sums of segments, and prefix sums of floating-point rows. Both add in a fixed order.
//
// A segment gets a group of lanes that suits the mean length, so that a warp's loads are coalesced. One that is
// far longer is left to the whole block afterwards. Short segments are bound by the two loads that follow each other,
// of offsets and of values, and long ones by memory bandwidth.
#include "segments/checks.cuh"
#include "numbers.cuh"
#include "scan.cuh"

constexpr u32 WARPS = THREADS / WARP;
constexpr u32 ITEMS = 8;
// Terms for each lane of a group, beyond which the block takes over.
constexpr u32 LONG = 128;

template <class Accumulator>
DEVICE BlockScan<typename Accumulator::Sum> scan_sums(typename Accumulator::Sum sum, u64 (&warp_totals)[WARPS]) {
    typedef typename Accumulator::Sum Sum;
    typedef typename Accumulator::Bits Bits;
    auto value = [](u64 bits) { return bit_cast<Sum>((Bits)bits); };
    BlockScan<u64> bits = scan_block<THREADS>((u64)bit_cast<Bits>(sum), warp_totals,
                                              [&](u64 a, u64 b) { return (u64)bit_cast<Bits>(value(a) + value(b)); });
    return {value(bits.exclusive), value(bits.total)};
}

STRUCT(SegmentSumParams);

// The sum of every `step`th value from `at` to `end`.
template <class Accumulator>
DEVICE typename Accumulator::Sum strided_sum(const SegmentSumParams& p, u32 type, u64 at, u64 end, u32 step) {
    typename Accumulator::Sum sum = 0;
    for (; at < end; at += ITEMS * step) {
        u32 remaining = (u32)min<u64>(end - at, ITEMS * step);
        typename Accumulator::Sum terms[ITEMS];
#pragma unroll
        for (u32 i = 0; i < ITEMS; ++i) {
            terms[i] = i * step < remaining ? Accumulator::load(p.values, type, at + i * step) : 0;
        }
#pragma unroll
        for (u32 i = 0; i < ITEMS; ++i) {
            sum += terms[i];
        }
    }
    return sum;
}

struct LongSegments {
    u64 warp_totals[WARPS];
    u32 count;
    u8 groups[THREADS];
};

template <class Accumulator>
DEVICE void sum_segments(const SegmentSumParams& p, u32 type, LongSegments& long_segments) {
    u32 shift = popc(p.lanes - 1);
    u32 groups = THREADS >> shift;
    u32 group = thread_id() >> shift;
    u32 rank = thread_id() & (p.lanes - 1);
    u64 count = p.offsets.len - 1;
    for (u64 first = (u64)block_id() * groups; first < count; first += (u64)block_count() * groups) {
        if (thread_id() == 0) {
            long_segments.count = 0;
        }
        sync_block();
        Span span = first + group < count ? p.checks.span(p.offsets, first + group, p.rows) : Span{0, 0};
        bool is_long = groups == 1 || span.size() * p.scale > LONG * p.lanes;
        if (is_long && rank == 0) {
            long_segments.groups[atomic_add(&long_segments.count, 1)] = (u8)group;
        }
        if (groups > 1) {
            typename Accumulator::Sum sum =
                is_long ? 0
                        : strided_sum<Accumulator>(p, type, span.begin * p.scale + rank, span.end * p.scale, p.lanes);
            for (u32 distance = 1; distance < p.lanes; distance *= 2) {
                sum += bit_cast<typename Accumulator::Sum>(
                    shuffle(bit_cast<typename Accumulator::Bits>(sum), lane_id() ^ distance));
            }
            if (!is_long && rank == 0 && first + group < count) {
                Accumulator::store(p.sums, type, first + group, sum);
            }
        }
        sync_block();
        for (u32 i = 0; i < long_segments.count; ++i) {
            u64 segment = first + long_segments.groups[i];
            span = p.checks.span(p.offsets, segment, p.rows);
            auto sum = scan_sums<Accumulator>(strided_sum<Accumulator>(p, type, span.begin * p.scale + thread_id(),
                                                                       span.end * p.scale, THREADS),
                                              long_segments.warp_totals)
                           .total;
            if (thread_id() == 0) {
                Accumulator::store(p.sums, type, segment, sum);
            }
        }
        sync_block();
    }
}

KERNEL(sum_f32, 8) {
    SHARED LongSegments long_segments;
    sum_segments<Singles>(p, F32, long_segments);
}

KERNEL(sum_integers, 4) {
    SHARED LongSegments long_segments;
    sum_segments<Integers>(p, p.dtype, long_segments);
}

KERNEL(sum_other_floats, 4) {
    SHARED LongSegments long_segments;
    if (p.dtype == F64) {
        sum_segments<Doubles>(p, F64, long_segments);
    } else {
        sum_segments<Singles>(p, p.dtype, long_segments);
    }
}

STRUCT(CumsumParams);

// A block walks a row, and each thread takes consecutive items of each step.
template <class Accumulator> DEVICE void scan_row(const CumsumParams& p, u64 row, u64 (&warp_totals)[WARPS]) {
    u64 lead = p.kind == ScanKind::Complete;
    u64 sums = row * (p.len + lead) + lead;
    if (lead && thread_id() == 0) {
        Accumulator::store(p.sums, p.dtype, sums - 1, 0);
    }
    typename Accumulator::Sum before = 0;
    for (u64 step = 0; step < p.len; step += THREADS * ITEMS) {
        u64 first = step + thread_id() * ITEMS;
        typename Accumulator::Sum prefix[ITEMS + 1] = {};
#pragma unroll
        for (u32 i = 0; i < ITEMS; ++i) {
            prefix[i + 1] =
                prefix[i] + (first + i < p.len ? Accumulator::load(p.values, p.dtype, row * p.len + first + i) : 0);
        }
        auto threads = scan_sums<Accumulator>(prefix[ITEMS], warp_totals);
#pragma unroll
        for (u32 i = 0; i < ITEMS; ++i) {
            if (first + i < p.len) {
                Accumulator::store(p.sums, p.dtype, sums + first + i,
                                   before + threads.exclusive +
                                       (p.kind == ScanKind::Exclusive ? prefix[i] : prefix[i + 1]));
            }
        }
        before += threads.total;
    }
}

KERNEL(scan_floats, 1) {
    SHARED u64 warp_totals[WARPS];
    for (u64 row = block_id(); row < p.rows; row += block_count()) {
        if (p.dtype == F64) {
            scan_row<Doubles>(p, row, warp_totals);
        } else {
            scan_row<Singles>(p, row, warp_totals);
        }
    }
}
