// Reporting bad data to the host. `faults.rs` is the other side.
#pragma once
#include "prelude.cuh"

struct FaultRecord {
    i64 details[4];
    u32 site;
};

struct FaultSink {
    u32* claim;
    volatile FaultRecord* record;
    u32 site;

    // Only the first report since the host last looked is kept. The operator's `FaultSite` words the numbers.
    DEVICE void report(i64 a, i64 b, i64 c, i64 d) const {
        if (*(volatile u32*)claim || atomic_or(claim, 1)) return;
        record->details[0] = a;
        record->details[1] = b;
        record->details[2] = c;
        record->details[3] = d;
        fence_for_host();
        record->site = site;
    }
};
