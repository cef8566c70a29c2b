// The recheck of a small batch that an update follows. The host is the limit there, so this makes the keys too.
#include "recheck.cuh"
#include "tbe-common/keys.cuh"

STRUCT(SaveParams);

KERNEL(tbe_save, 2) {
    SHARED u32 scan_storage[THREADS / WARP];
    grid_dependency_wait();
    make_keys<THREADS>(p.keys, peek_flags(p.keys.batch), scan_storage);
    recheck<THREADS>(p.forward, scan_storage);
}
