// What comes before and after work that may rewrite all rows in their tables. Each kernel returns at once unless that
// work's condition holds. Otherwise a thread takes a line or a distinct row in a grid-stride loop, and PCIe is the
// limit.
#include "lines.cuh"

STRUCT(Conditional);

KERNEL(cache_flush_if, 1) {
    if (*p.condition) {
        flush_lines(p.cache);
    }
}

// Fetches the row of each line again.
KERNEL(cache_reload_if, 1) {
    const Lines& lines = p.cache.lines;
    if (!*p.condition) {
        return;
    }
    if (grid_thread(THREADS) == 0) {
        ++*lines.epoch;
    }
    u64 count = (u64)lines.sets * lines.ways;
    in_whole_warps(count, [&](u64 line) {
        BackingRow backing = line < count ? p.cache.backing.row(lines.tags[line]) : BackingRow{};
        copy_rows(backing.data, lines.row(line), backing.location == Location::Cached ? backing.bytes : 0,
                  lines.line_bytes);
    });
}

// The same for a batch's spill rows.
KERNEL(cache_reload_spilled_if, 1) {
    const PinnedRows& pinned = p.pinned;
    if (!*p.condition) {
        return;
    }
    in_whole_warps(pinned.keys.count, [&](u64 i) {
        u32 slot = i < pinned.keys.count ? pinned.slots[i] : NO_SLOT;
        bool is_spilled = slot >= SPILLED && slot < MISSED;
        BackingRow backing = is_spilled ? p.cache.backing.row(pinned.keys[i]) : BackingRow{};
        u8* to = is_spilled ? pinned.row(p.cache.lines, slot, backing.data) : nullptr;
        copy_rows(backing.data, to, backing.bytes, pinned.spill_row_bytes);
    });
}
