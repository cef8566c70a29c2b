// Runs of equal keys in a sorted list, as in unique and run-length encoding. `rank_runs` numbers them.
#pragma once
#include "prelude.cuh"

struct SortedKeys {
    FIELDS(SortedKeys);

    DEVICE u64 operator[](u64 at) const { return load_key(data, wide, at); }

    // Whether position `at`, which is below `count`, is the first of a run.
    DEVICE bool starts_run(u64 at) const {
        u64 key = (*this)[at];
        return (!has_limit || key < limit) && (at == 0 || (*this)[at - 1] != key);
    }

    // How many keys from position `at` on equal the one there. It is a galloping search, since most runs are short.
    DEVICE u32 run_length(u64 at) const {
        u64 key = (*this)[at];
        u32 left = count - (u32)at;
        auto is_same = [&](u32 ahead) { return (*this)[at + ahead] == key; };
        u32 ahead = 1;
        while (ahead < left && is_same(ahead)) {
            ahead *= 2;
        }
        return last_where(ahead / 2, min(ahead, left) - 1, is_same) + 1;
    }
};
