// Reporting bad data to the host. `faults.rs` has the protocol.
#pragma once
#include "prelude.cuh"

STRUCT(FaultRecord);
STRUCT(FaultMailbox);

struct FaultSink {
    FIELDS(FaultSink);

    // Only a call's first report is kept. The sink's `Describe` function makes an error of the numbers.
    DEVICE void report(i64 a, i64 b, i64 c, i64 d) const {
        u32* claim = claims + call % FAULT_SLOTS;
        if (*(volatile u32*)claim == call || atomic_exchange(claim, call) == call) {
            return;
        }
        volatile FaultRecord* record = mailbox->records + call % FAULT_SLOTS;
        if (record->site) {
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
        mailbox->has_mail = 1;
    }
};
