// A pass's scattering as a launch of its own.
#include "scatter.cuh"

KERNEL(scatter_tiles, 2) {
    SHARED ScatterStorage shared;
    scatter_part(p, {p.pass, block_id()}, shared);
}
