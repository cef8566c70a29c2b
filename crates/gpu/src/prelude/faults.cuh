// Reporting bad data to the host. `faults.rs` has the protocol.
#pragma once
#include "prelude.cuh"

STRUCT(FaultRecord);

struct FaultSink {
    FIELDS(FaultSink);

    // Only a call's first report is kept. The sink's `Describe` function makes an error of the numbers.
    DEVICE void report(i64 a, i64 b, i64 c, i64 d) const {
        if (*(volatile u32*)claim == call || atomic_exchange(claim, call) == call || record->site) {
            return;
        }
        record->details[0] = a;
        record->details[1] = b;
        record->details[2] = c;
        record->details[3] = d;
        record->call = call;
        threadfence_system();
        record->site = site;
        threadfence_system();
        *has_mail = 1;
    }
};
