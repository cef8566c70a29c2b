// Copies each patch of a convolution's input into a row. 32 lanes take a patch, and share out its lines along the
// width. Neighbouring patches share their reads through L1, so the bandwidth of the writes limits it.
#include "vectors.cuh"

struct Sweep {
    FIELDS(Sweep);

    // Takes this axis's stop off the end of a patch's number, and gives the position of its first tap. A position in
    // the leading padding wraps around, so that all padding is at or above the extent.
    DEVICE u32 first_tap(u64& patch) const {
        u64 rest = div_u64(patch, stops);
        u32 stop = (u32)(patch - rest * stops);
        patch = rest;
        return stop * stride - padding;
    }
};

STRUCT(PatchParams);

template <class Vector> DEVICE void unfold(const PatchParams& p) {
    u32 per_tap = (u32)p.channels / sizeof(Vector);
    u32 per_line = per_tap * p.width.taps;
    u32 lines = p.depth.taps * p.height.taps;
    u32 per_patch = (u32)p.patch_bytes / sizeof(Vector);
    for (u64 row = grid_thread(THREADS) / 32; row < p.count; row += grid_size(THREADS) / 32) {
        u64 rest = p.first + row;
        u32 left = p.width.first_tap(rest);
        u32 top = p.height.first_tap(rest);
        u32 front = p.depth.first_tap(rest);
        Vector* patch = (Vector*)(p.patches + row * p.patch_bytes);
        for (u32 at = thread_id() % 32; at < per_line; at += 32) {
            u32 tap = at / per_tap;
            u32 x = left + tap * p.width.dilation;
            u64 channel = (at - tap * per_tap) * sizeof(Vector);
            u64 column = rest * p.batch_pitch + x * p.width.pitch + channel * p.channel_pitch;
            Vector* to = patch + at;
            for (u32 plane = 0; plane < p.depth.taps; ++plane) {
                u32 z = front + plane * p.depth.dilation;
                bool is_inside = x < p.width.extent && z < p.depth.extent;
                for (u32 line = 0; line < p.height.taps; ++line) {
                    u32 y = top + line * p.height.dilation;
                    Vector value = {};
                    if (is_inside && y < p.height.extent) {
                        value = *(const Vector*)(p.input + column + z * p.depth.pitch + y * p.height.pitch);
                    }
                    *to = value;
                    to += per_line;
                }
            }
        }
        u32 padding_at = lines * per_line + thread_id() % 32;
        if (padding_at < per_patch) {
            patch[padding_at] = Vector{};
        }
    }
}

KERNEL(unfold_vectors, 4) { unfold<FourWords>(p); }

KERNEL(unfold_bytes, 4) { unfold<u8>(p); }
