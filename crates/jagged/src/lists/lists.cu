// Works out short lists from offsets, lengths and indices, a thread per element. The launch is most of the cost.
// `lists/cpu.rs` has a function of each kernel's name, which says what it makes.
#include "segments/checks.cuh"

struct OutputList {
    FIELDS(OutputList);

    DEVICE void set(u64 at, i64 value) const { store_key(data, wide, at, value); }
};

STRUCT(ListsParams);

#define FOR_EACH(at) for (u64 at = grid_thread(THREADS); at < p.count; at += grid_size(THREADS))

KERNEL(indices_for_all_keys, 1) {
    const Ints& indices = p.inputs[0];
    const OutputList& segments = p.outputs[0];
    u64 batch = p.scalars[0];
    FOR_EACH(at) {
        u64 key = at / indices.len;
        u64 position = at % indices.len;
        bool is_valid = p.checks.is_index(indices, position, indices[position], batch);
        segments.set(at, key * batch + (is_valid ? indices[position] : 0));
    }
}

KERNEL(starts_of_ends, 1) {
    const Ints& indices = p.inputs[0];
    const Ints& ends = p.inputs[1];
    const Ints& new_ends = p.inputs[2];
    const OutputList& starts = p.outputs[0];
    const OutputList& new_offsets = p.outputs[1];
    i64 rows = p.scalars[0];
    FOR_EACH(at) {
        new_offsets.set(at, at == 0 ? 0 : new_ends[at - 1]);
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
            i64 new_end = new_ends[at];
            i64 end = p.checks.within(ends, segment, ends[segment], start, rows);
            p.checks.within(new_ends, at, new_end, before, before + (end - start));
        }
        starts.set(at, start);
    }
}

KERNEL(slices, 1) {
    const Ints& offsets = p.inputs[0];
    const Ints& start = p.inputs[1];
    const OutputList& first_rows = p.outputs[0];
    const OutputList& lengths = p.outputs[1];
    u64 max_length = p.scalars[0];
    FOR_EACH(at) {
        i64 length = max((i64)((u64)offsets[at + 1] - offsets[at]), 0ll);
        i64 skipped = start ? p.checks.within(start, at, start[at], 0, length) : 0;
        first_rows.set(at, (u64)offsets[at] + skipped);
        lengths.set(at, min((u64)(length - skipped), max_length));
    }
}

KERNEL(flags_of_mask, 1) {
    const u8* mask = (const u8*)p.inputs[0].data;
    const OutputList& flags = p.outputs[0];
    FOR_EACH(at) { flags.set(at, mask[at] != 0); }
}

KERNEL(kept_rows, 1) {
    const Ints& ranks = p.inputs[0];
    const Ints& offsets = p.inputs[1];
    const OutputList& rows = p.outputs[0];
    const OutputList& lengths = p.outputs[1];
    auto rank_at = [&](u64 segment) { return ranks[clamp<i64>(offsets[segment], 0, ranks.len - 1)]; };
    FOR_EACH(at) {
        if (at + 1 < ranks.len && ranks[at + 1] != ranks[at]) {
            rows.set(ranks[at], at);
        }
        if (at + 1 < offsets.len) {
            lengths.set(at, rank_at(at + 1) - rank_at(at));
        }
    }
}

KERNEL(source_mask, 1) {
    const Ints& sources = p.inputs[0];
    const Ints& targets = p.inputs[1];
    u8* mask = (u8*)p.outputs[0].data;
    u64 size = p.scalars[0];
    u32 size_name = (u32)p.scalars[1];
    u64 segments = sources.len - 1;
    auto start = [&](u64 segment) { return (u64)sources[segment] + targets[segment]; };
    if (grid_thread(THREADS) == 0 && start(segments) > size) {
        p.checks.report(Violation::Total, size_name, 0, size, start(segments));
    }
    FOR_EACH(at) {
        u64 segment = 0;
        for (u64 count = segments + 1; count > 1; count -= count / 2) {
            segment += start(segment + count / 2) <= at ? count / 2 : 0;
        }
        mask[at] = segment < segments && at - targets[segment] < (u64)sources[segment + 1];
    }
}

KERNEL(weights_and_ones, 1) {
    const void* weights = p.inputs[0].data;
    const OutputList& pairs = p.outputs[0];
    u32 dtype = (u32)p.scalars[0];
    FOR_EACH(at) {
        float weight = dtype == F32    ? ((const float*)weights)[at]
                       : dtype == F16  ? from_f16(((const u16*)weights)[at])
                       : dtype == BF16 ? as_float((u32)((const u16*)weights)[at] << 16)
                                       : (float)((const double*)weights)[at];
        pairs.set(at, (u64)as_bits(1.0f) << 32 | as_bits(weight));
    }
}
