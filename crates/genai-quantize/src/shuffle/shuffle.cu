// Packs and shuffles 4-bit integers, and makes their tables. A thread writes one byte: this runs once for a model.
#include "formats.cuh"

constexpr u32 PACK = 0;
constexpr u32 SHUFFLE = 1;

struct Rearrange {
    const u8* from;
    u8* to;
    u64 bytes;
    u64 lines;
    u64 depth;
    u32 type;
    u32 task;
};

// The code for this half of a byte of the result. It undoes `shuffled_index`.
DEVICE u32 shuffled(const Rearrange& p, u64 at) {
    u64 run = p.type == INT4_FOR_BF16 ? 2 : 4;
    u64 within = at % (p.lines * p.depth);
    u64 tile = within / (128 * run);
    u64 lane = within / (4 * run) % 32;
    u64 half = within % (4 * run);
    u64 value = run == 2 ? half % 4 * 2 + half / 4 : half;
    u64 line = tile % (p.lines / 16) * 16 + value / run % 2 * 8 + lane / 4;
    u64 place = (tile / (p.lines / 16) * 8 + value / (2 * run) * 4 + lane % 4) * run + value % run;
    u32 code = p.from[(at - within + line * p.depth + place) / 2] >> place % 2 * 4 & 15;
    return p.type == INT4_FOR_FP8 && code > 0 && code < 8 ? 8 - code : code;
}

UNTYPED_KERNEL(rearrange, 256, 1, Rearrange) {
    for (u64 at = grid_thread(256); at < p.bytes; at += grid_size(256)) {
        if (p.task == PACK) {
            p.to[at] = (u8)((p.from[2 * at] & 15) | p.from[2 * at + 1] << 4);
        } else if (p.task == SHUFFLE) {
            p.to[at] = (u8)(shuffled(p, 2 * at) | shuffled(p, 2 * at + 1) << 4);
        } else {
            p.to[at] = (u8)to_code(E4M3, from_code(E4M3, p.from[at / 8]) * ((float)(at % 8) - 8));
        }
    }
}
