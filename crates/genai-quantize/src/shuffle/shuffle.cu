// Packs and shuffles 4-bit integers, and makes their lookup tables. A thread writes one byte. Its 64-bit divisions
// limit it, which matters little, since it runs once for a model.
#include "formats.cuh"

STRUCT(ShuffleParams);

// The code for this nibble of the result. It undoes `shuffled_index`.
DEVICE u32 shuffled_code(const ShuffleParams& p, u64 at) {
    u64 per_register = p.element_type == ElementType::Int4ForBf16 ? 2 : 4;
    u64 in_matrix = at % (p.n * p.k);
    u64 tile = in_matrix / (128 * per_register);
    u64 lane = in_matrix / (4 * per_register) % 32;
    u64 nibble = in_matrix % (4 * per_register);
    u64 element = per_register == 2 ? nibble % 4 * 2 + nibble / 4 : nibble;
    u64 row = tile % (p.n / 16) * 16 + element / per_register % 2 * 8 + lane / 4;
    u64 k =
        (tile / (p.n / 16) * 8 + element / (2 * per_register) * 4 + lane % 4) * per_register + element % per_register;
    u32 code = p.from[(at - in_matrix + row * p.k + k) / 2] >> k % 2 * 4 & 15;
    return p.element_type == ElementType::Int4ForFp8 && code > 0 && code < 8 ? 8 - code : code;
}

KERNEL(transform_int4, 1) {
    for (u64 at = grid_thread(THREADS); at < p.bytes; at += grid_size(THREADS)) {
        if (p.transform == Transform::Pack) {
            p.to[at] = (u8)((p.from[2 * at] & 15) | p.from[2 * at + 1] << 4);
        } else if (p.transform == Transform::Shuffle) {
            p.to[at] = (u8)(shuffled_code(p, 2 * at) | shuffled_code(p, 2 * at + 1) << 4);
        } else {
            p.to[at] = (u8)to_code(E4M3, from_code(E4M3, p.from[at / 8]) * ((float)(at % 8) - 8));
        }
    }
}
