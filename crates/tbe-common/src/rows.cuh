// The one way that kernels reach a table's rows. `rows.rs` is the host's side.
#pragma once
#include "prelude.cuh"

struct Table {
    u64 start, rows, first_row, dim;
};

struct Rows {
    u8* tables;
    const u64* addresses;

    // The row that lies `byte` bytes into the buffer of all tables, as lookup number `lookup` reaches it.
    // A variant's ADDRESSING constant decides between the two ways when it is compiled.
    template <u32 ADDRESSING> DEVICE u8* row(u64 byte, u32 lookup) const { return from<ADDRESSING>(0, 0)(byte, lookup); }

    // The same for a loop: `byte` then counts from `start`, and the result is `skipped` bytes into the row.
    template <u32 ADDRESSING> DEVICE auto from(u64 start, u32 skipped) const {
        bool addressed = chosen(ADDRESSING, addresses != nullptr);
        u8* first = addressed ? nullptr : kept_whole(tables + start + skipped);
        return [=, list = addresses](u64 byte, u32 lookup) { return addressed ? (u8*)list[lookup] + skipped : first + byte; };
    }
};
