// The area under ROC curves. A block traces a piece of one task's curve, and then a block joins a task's pieces. In
// both, a thread takes neighbouring parts. The scattered loads of labels and weights are the limit.
#include "reals.cuh"

constexpr u32 PER_THREAD = 8;
constexpr u32 PIECE = THREADS * PER_THREAD;

struct Curve {
    double right;
    double up;
    double area;

    DEVICE Curve then(const Curve& next) const {
        return {right + next.right, up + next.up, area + next.area + up * next.right};
    }
};

struct Auc {
    Checks checks;
    Ints order;
    const void* labels;
    const void* weights;
    Curve* pieces;
    void* areas;
    u64 tasks;
    u64 samples;
    u32 label_type;
    u32 weight_type;
    u32 area_type;
};

// The threads' curves in order. The whole block calls this, and the first thread gets the result.
DEVICE Curve join_block(Curve curve, Curve (&shared)[THREADS]) {
    for (u32 distance = 1; distance < THREADS; distance *= 2) {
        if (thread_id() % (2 * distance) == distance) {
            shared[thread_id()] = curve;
        }
        sync_block();
        if (thread_id() % (2 * distance) == 0) {
            curve = curve.then(shared[thread_id() + distance]);
        }
    }
    sync_block();
    return curve;
}

UNTYPED_KERNEL(trace_curves, THREADS, 1, Auc) {
    SHARED Curve shared[THREADS];
    u64 per_task = (p.samples + PIECE - 1) / PIECE;
    for (u64 piece = block_id(); piece < p.tasks * per_task; piece += block_count()) {
        u64 row = piece / per_task * p.samples;
        u64 first = piece % per_task * PIECE + thread_id() * PER_THREAD;
        Curve curve = {};
        for (u64 rank = first; rank < min(first + PER_THREAD, p.samples); ++rank) {
            i64 sample = p.order[row + rank];
            if (!p.checks.is_index(p.order, row + rank, sample, p.samples)) {
                continue;
            }
            double label = load_real(p.labels, p.label_type, row + sample);
            double weight = load_real(p.weights, p.weight_type, row + sample);
            double right = weight * (1 - label);
            double up = weight * label;
            curve = curve.then({right, up, rank == 0 ? 0 : 0.5 * right * up});
        }
        curve = join_block(curve, shared);
        if (thread_id() == 0) {
            p.pieces[piece] = curve;
        }
    }
}

UNTYPED_KERNEL(join_curves, THREADS, 1, Auc) {
    SHARED Curve shared[THREADS];
    u64 per_task = (p.samples + PIECE - 1) / PIECE;
    u64 share = (per_task + THREADS - 1) / THREADS;
    for (u64 task = block_id(); task < p.tasks; task += block_count()) {
        Curve curve = {};
        for (u64 piece = thread_id() * share; piece < min((thread_id() + 1) * share, per_task); ++piece) {
            curve = curve.then(p.pieces[task * per_task + piece]);
        }
        curve = join_block(curve, shared);
        double whole = curve.right * curve.up;
        if (thread_id() == 0) {
            store_real(p.areas, p.area_type, task, whole == 0 ? 0.5 : curve.area / whole);
        }
    }
}
