// The one way that kernels reach the rows of a table, and those of its optimizer state. `rows.rs` is the host's side.
#pragma once
#include "prelude.cuh"

struct Table {
    u64 start;
    u64 rows;
    u64 first_row;
    u64 dim;
};

struct TableHome {
    u64 buffer;
    u64 start;
};

// `Resolver`. All of it is null for a slot that the optimizer does not have.
struct Rows {
    u8* tables;
    const u64* addresses;
    u8* second;  // with `homes`, which says where each table is; lookups never get such rows
    const TableHome* homes;

    DEVICE bool exists() const { return tables || addresses; }

    // For an update: the row that starts `offset` elements into table `t`, which would start at element `start` of one
    // buffer. With ADDRESSING at 0, a variant knows that it does.
    template <u32 ADDRESSING> DEVICE u8* locate(u32 t, u64 start, u64 offset, u32 size, u32 lookup) const {
        if (ADDRESSING && addresses) {
            return (u8*)addresses[lookup];
        }
        if (ADDRESSING && homes) {
            return (homes[t].buffer ? second : tables) + (homes[t].start + offset) * size;
        }
        return tables + (start + offset) * size;
    }

    // The row that lies `byte` bytes into the buffer of all tables, as lookup number `lookup` reaches it.
    // A variant's ADDRESSING constant decides between the two ways when it is compiled.
    template <u32 ADDRESSING> DEVICE u8* row(u64 byte, u32 lookup) const {
        return from<ADDRESSING>(0, 0)(byte, lookup);
    }

    // The same for a loop: `byte` then counts from `start`, and the result is `skipped` bytes into the row.
    template <u32 ADDRESSING> DEVICE auto from(u64 start, u32 skipped) const {
        bool addressed = chosen(ADDRESSING, addresses != nullptr);
        u8* first = addressed ? nullptr : kept_whole(tables + start + skipped);
        return [=, list = addresses](u64 byte, u32 lookup) {
            return addressed ? (u8*)list[lookup] + skipped : first + byte;
        };
    }
};
