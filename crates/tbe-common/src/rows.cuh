// The one way that kernels reach the rows of a table, and those of its optimizer state. `rows.rs` is the host's side.
#pragma once
#include "prelude.cuh"

STRUCT(TableLayout);
STRUCT(TableLocation);

// ADDRESSING is a variant's constant: 0 promises that all rows are in the one buffer `tables`.
struct Resolver {
    FIELDS(Resolver);

    DEVICE bool exists() const { return tables || addresses; }

    // For an update: the row that starts `offset` elements into `table`, which would start at element `start` of one
    // buffer.
    template <u32 ADDRESSING>
    DEVICE u8* locate(u32 table, u64 start, u64 offset, u32 element_size, u32 position) const {
        if (ADDRESSING && addresses) {
            return (u8*)addresses[position];
        }
        if (ADDRESSING && locations) {
            return (locations[table].buffer ? second : tables) + (locations[table].start + offset) * element_size;
        }
        return tables + (start + offset) * element_size;
    }

    // For a lookup, whose rows are never in two buffers: the row of the lookup at `position`, which would lie
    // `byte_offset` into the buffer of all tables.
    template <u32 ADDRESSING> DEVICE u8* row(u64 byte_offset, u32 position) const {
        return row_addresser<ADDRESSING>(0, 0)(byte_offset, position);
    }

    // `row` as a function for a loop. Its `byte_offset` counts from `table_start`, and its result is `byte_in_row` into
    // the row.
    template <u32 ADDRESSING> DEVICE auto row_addresser(u64 table_start, u32 byte_in_row) const {
        bool addressed = chosen(ADDRESSING, addresses != nullptr);
        u8* base = addressed ? nullptr : pin_in_registers(tables + table_start + byte_in_row);
        return [=, list = addresses](u64 byte_offset, u32 position) {
            return addressed ? (u8*)list[position] + byte_in_row : base + byte_offset;
        };
    }
};
