// How a row holds its values. `row_type.rs` is the host's side.
#pragma once
#include "prelude.cuh"

// These follow F32, F16 and BF16.
constexpr u32 FP8 = 3;
constexpr u32 INT8 = 4;
constexpr u32 INT4 = 5;
constexpr u32 INT2 = 6;

DEVICE u32 bits_of(u32 type) { return type == F32 ? 32 : type <= BF16 ? 16 : type <= INT8 ? 8 : type == INT4 ? 4 : 2; }
DEVICE bool is_scaled(u32 type) { return type >= INT8; }
DEVICE u32 header_of(u32 type) { return is_scaled(type) ? 4 : 0; }
