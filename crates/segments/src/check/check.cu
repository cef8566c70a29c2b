// Checks a whole list, a thread per element. Lists are short, so the launch is most of the cost.
#include "checks.cuh"

constexpr u32 THREADS = 256;
constexpr u32 INDICES = 0;
constexpr u32 LENGTHS = 1;
constexpr u32 PARTITION = 3;

struct Check {
    Checks checks;
    Ints list;
    i64 bound;
    u32 kind;
};

UNTYPED_KERNEL(check_list, THREADS, 1, Check) {
    for (u64 at = grid_thread(THREADS); at < p.list.len; at += grid_size(THREADS)) {
        i64 found = p.list[at];
        if (p.kind == INDICES) {
            p.checks.is_index(p.list, at, found, p.bound);
            continue;
        }
        i64 low = p.kind == LENGTHS || at == 0 ? 0 : p.list[at - 1];
        // A bad neighbour is reported by its own thread.
        p.checks.within(p.list, at, found, low < 0 || low > p.bound ? 0 : low, p.bound);
        if (p.kind == PARTITION && at == 0) {
            p.checks.equals(p.list, at, 0);
        }
        if (p.kind == PARTITION && at + 1 == p.list.len) {
            p.checks.equals(p.list, at, p.bound);
        }
    }
}
