// Checks a whole list, a thread per element. Lists are short, so the launch is most of the cost.
#include "checks.cuh"

STRUCT(CheckParams);

KERNEL(check_list, 1) {
    for (u64 at = grid_thread(THREADS); at < p.list.len; at += grid_size(THREADS)) {
        i64 found = p.list[at];
        if (p.kind == ListKind::Indices) {
            p.checks.is_index(p.list, at, found, p.bound);
            continue;
        }
        i64 low = p.kind == ListKind::Lengths || at == 0 ? 0 : p.list[at - 1];
        // A bad neighbour is reported by its own thread.
        p.checks.within(p.list, at, found, low < 0 || low > p.bound ? 0 : low, p.bound);
        if (p.kind == ListKind::Partition && at == 0) {
            p.checks.equals(p.list, at, 0);
        }
        if (p.kind == ListKind::Partition && at + 1 == p.list.len) {
            p.checks.equals(p.list, at, p.bound);
        }
    }
}
