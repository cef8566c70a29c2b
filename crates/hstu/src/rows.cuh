// Tensors of shape [tokens, heads, dim] whose last axis is contiguous.
#pragma once
#include "vectors.cuh"

struct Rows {
    FIELDS(Rows);

    DEVICE u8* at(u32 token, u32 head) const { return data + token * token_pitch + head * head_pitch; }

    // Zeroes the tokens from `begin` to `end`. This thread is number `thread` of the `threads` that call it.
    DEVICE void zero(u32 type, u32 heads, u32 begin, u32 end, u32 thread, u32 threads) const {
        u32 bytes = dim * size_of(type);
        u32 step = ((u64)data | token_pitch | head_pitch | bytes) % 16 ? 2 : 16;
        u32 per_head = bytes / step;
        u32 per_token = heads * per_head;
        u64 count = begin < end ? (u64)(end - begin) * per_token : 0;
        for (u64 i = thread; i < count; i += threads) {
            u32 token = (u32)div_u64(i, per_token);
            u32 piece = (u32)(i - (u64)token * per_token);
            u8* to = at(begin + token, piece / per_head) + piece % per_head * step;
            if (step == 16) {
                *(FourWords*)to = {};
            } else {
                *(u16*)to = 0;
            }
        }
    }
};

DEVICE float load_element(u32 type, const u8* row, u32 i) {
    if (type == F32) {
        return ((const float*)row)[i];
    }
    u16 bits = ((const u16*)row)[i];
    return type == F16 ? from_f16(bits) : as_float((u32)bits << 16);
}

// Two values in F16 or BF16, the first in the low half.
DEVICE u32 to_pair(u32 type, float low, float high) {
    return type == F16 ? to_f16_pair(low, high) : to_bf16_pair(low, high);
}

DEVICE void store_element(u32 type, u8* row, u32 i, float value) {
    if (type == F32) {
        ((float*)row)[i] = value;
    } else {
        ((u16*)row)[i] = (u16)to_pair(type, value, 0.0f);
    }
}
