// Works out short lists from offsets, lengths and indices, a thread per element. The launch is most of the cost.
// `lists/cpu.rs` has a function of each kernel's name, which says what it makes.
#include "checks.cuh"

constexpr u32 THREADS = 256;

// A list to write.
struct Filled {
    void* data;
    u64 wide;

    DEVICE void set(u64 at, i64 value) const { store_key(data, wide, at, value); }
};

// Each kernel names the parts that it uses.
struct Lists {
    Checks checks;
    Ints inputs[3];
    Filled outputs[2];
    u64 count;
    u64 numbers[2];
};

#define FOR_EACH(at) for (u64 at = grid_thread(THREADS); at < p.count; at += grid_size(THREADS))

UNTYPED_KERNEL(indices_for_all_keys, THREADS, 1, Lists) {
    const Ints& indices = p.inputs[0];
    u64 batch = p.numbers[0];
    FOR_EACH(at) {
        u64 key = at / indices.len;
        u64 position = at % indices.len;
        p.outputs[0].set(
            at, key * batch + (p.checks.is_index(indices, position, indices[position], batch) ? indices[position] : 0));
    }
}

UNTYPED_KERNEL(starts_of_ends, THREADS, 1, Lists) {
    const Ints& indices = p.inputs[0];
    const Ints& ends = p.inputs[1];
    const Ints& new_ends = p.inputs[2];
    i64 rows = p.numbers[0];
    FOR_EACH(at) {
        p.outputs[1].set(at, at == 0 ? 0 : new_ends[at - 1]);
        if (at == indices.len) {
            continue;
        }
        i64 segment = indices[at];
        i64 start = 0;
        i64 before = at == 0 ? 0 : clamp(new_ends[at - 1], 0ll, 1ll << 62);
        if (p.checks.is_index(indices, at, segment, ends.len)) {
            if (segment > 0) {
                start = p.checks.within(ends, segment - 1, ends[segment - 1], 0, rows);
            }
            p.checks.within(new_ends, at, new_ends[at], before,
                            before + (p.checks.within(ends, segment, ends[segment], start, rows) - start));
        }
        p.outputs[0].set(at, start);
    }
}

UNTYPED_KERNEL(slices, THREADS, 1, Lists) {
    const Ints& offsets = p.inputs[0];
    const Ints& start = p.inputs[1];
    u64 max_length = p.numbers[0];
    FOR_EACH(at) {
        i64 length = max((i64)((u64)offsets[at + 1] - offsets[at]), 0ll);
        i64 skipped = start ? p.checks.within(start, at, start[at], 0, length) : 0;
        p.outputs[0].set(at, (u64)offsets[at] + skipped);
        p.outputs[1].set(at, min((u64)(length - skipped), max_length));
    }
}

UNTYPED_KERNEL(flags_of_mask, THREADS, 1, Lists) {
    FOR_EACH(at) p.outputs[0].set(at, ((const u8*)p.inputs[0].data)[at] != 0);
}

UNTYPED_KERNEL(kept_rows, THREADS, 1, Lists) {
    const Ints& ranks = p.inputs[0];
    const Ints& offsets = p.inputs[1];
    auto rank_at = [&](u64 segment) { return ranks[clamp<i64>(offsets[segment], 0, ranks.len - 1)]; };
    FOR_EACH(at) {
        if (at + 1 < ranks.len && ranks[at + 1] != ranks[at]) {
            p.outputs[0].set(ranks[at], at);
        }
        if (at + 1 < offsets.len) {
            p.outputs[1].set(at, rank_at(at + 1) - rank_at(at));
        }
    }
}

UNTYPED_KERNEL(source_mask, THREADS, 1, Lists) {
    const Ints& sources = p.inputs[0];
    const Ints& targets = p.inputs[1];
    u64 size = p.numbers[0];
    u64 segments = sources.len - 1;
    auto start = [&](u64 segment) { return (u64)sources[segment] + targets[segment]; };
    if (grid_thread(THREADS) == 0 && start(segments) > size) {
        p.checks.report(Violation::Total, (u32)p.numbers[1], 0, size, start(segments));
    }
    FOR_EACH(at) {
        u64 segment = 0;
        for (u64 count = segments + 1; count > 1; count -= count / 2) {
            segment += start(segment + count / 2) <= at ? count / 2 : 0;
        }
        ((u8*)p.outputs[0].data)[at] = segment < segments && at - targets[segment] < (u64)sources[segment + 1];
    }
}

UNTYPED_KERNEL(weights_and_ones, THREADS, 1, Lists) {
    const void* weights = p.inputs[0].data;
    u32 type = (u32)p.numbers[0];
    FOR_EACH(at) {
        float weight = type == F32    ? ((const float*)weights)[at]
                       : type == F16  ? from_f16(((const u16*)weights)[at])
                       : type == BF16 ? as_float((u32)((const u16*)weights)[at] << 16)
                                      : (float)((const double*)weights)[at];
        p.outputs[0].set(at, (u64)as_bits(1.0f) << 32 | as_bits(weight));
    }
}
