// The parameter of both kernels.
#pragma once
#include "offsets.cuh"

struct DeviceOperand {
    FIELDS(DeviceOperand);

    DEVICE u8* matrix(u64 segment, u64 start, u64 head) const {
        return data + (jagged ? start * pitch : segment * per_segment) + head * per_head;
    }
};

STRUCT(BmmParams);
