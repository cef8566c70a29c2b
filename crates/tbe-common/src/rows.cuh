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
    template <u32 ADDRESSING> DEVICE u8* row(u64 byte, u32 lookup) const {
        return chosen(ADDRESSING, addresses != nullptr) ? (u8*)addresses[lookup] : tables + byte;
    }
};
