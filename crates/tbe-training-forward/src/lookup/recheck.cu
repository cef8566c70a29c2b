// The recheck alone, on a block per SM.
#include "recheck.cuh"

KERNEL(tbe_recheck, 1) {
    SHARED u32 scan_storage[THREADS / WARP];
    launch_dependents();
    grid_dependency_wait();
    recheck<THREADS>(p, scan_storage);
}
