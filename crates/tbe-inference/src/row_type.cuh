// How a row holds its values. `row_type.rs` is the host's side.
#pragma once
#include "prelude.cuh"

using RowType::FP8;
using RowType::Int2;
using RowType::Int4;
using RowType::Int8;

static_assert(RowType::F32 == F32 && RowType::F16 == F16 && RowType::BF16 == BF16, "such row types are also dtypes");

DEVICE u32 bits_of(u32 type) { return type == F32 ? 32 : type <= BF16 ? 16 : type <= Int8 ? 8 : type == Int4 ? 4 : 2; }

// Whether a row starts with a header: an F16 scale and an F16 bias.
DEVICE bool is_scaled(u32 type) { return type >= Int8; }
DEVICE u32 header_bytes(u32 type) { return is_scaled(type) ? 4 : 0; }
