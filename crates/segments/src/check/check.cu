// Checks a whole list, a thread per element. Lists are short, so the launch is most of the cost.
#include "checks.cuh"

STRUCT(CheckParams);

KERNEL(check_list, 1) {
    for (u64 at = grid_thread(THREADS); at < p.list.len; at += grid_size(THREADS)) {
        if (p.kind == ListKind::Indices) {
            p.checks.is_index(p.list, at, p.list[at], p.bound);
        } else if (p.kind == ListKind::Lengths) {
            p.checks.length(p.list, at, p.bound);
        } else if (p.kind == ListKind::Offsets) {
            p.checks.offset(p.list, at, p.bound);
        } else {
            p.checks.partition(p.list, at, p.bound);
        }
    }
}
