// The area under ROC curves, as a reduction in two passes. In `auc_partial` a block reduces a chunk of one task's
// samples, and in `auc_reduce` a block reduces a task's chunks. The operation does not commute, so a thread takes
// consecutive items. The scattered loads of labels and weights are the limit.
#include "reals.cuh"

struct Curve {
    FIELDS(Curve);

    DEVICE Curve followed_by(const Curve& next) const {
        return {false_positives + next.false_positives, true_positives + next.true_positives,
                area + next.area + true_positives * next.false_positives};
    }
};

STRUCT(AucParams);

// The threads' curves in order. The whole block calls this, and the first thread gets the result.
DEVICE Curve reduce_block(Curve curve, Curve (&shared)[THREADS]) {
    for (u32 distance = 1; distance < THREADS; distance *= 2) {
        if (thread_id() % (2 * distance) == distance) {
            shared[thread_id()] = curve;
        }
        sync_block();
        if (thread_id() % (2 * distance) == 0) {
            curve = curve.followed_by(shared[thread_id() + distance]);
        }
    }
    sync_block();
    return curve;
}

KERNEL(auc_partial, 1) {
    SHARED Curve shared[THREADS];
    u64 chunks_per_task = (p.samples + CHUNK - 1) / CHUNK;
    for (u64 chunk = block_id(); chunk < p.tasks * chunks_per_task; chunk += block_count()) {
        u64 row = chunk / chunks_per_task * p.samples;
        u64 first = chunk % chunks_per_task * CHUNK + thread_id() * PER_THREAD;
        Curve curve = {};
        for (u64 rank = first; rank < min(first + PER_THREAD, p.samples); ++rank) {
            i64 sample = p.order[row + rank];
            if (!p.checks.is_index(p.order, row + rank, sample, p.samples)) {
                continue;
            }
            double label = load_real(p.labels, p.label_type, row + sample);
            double weight = load_real(p.weights, p.weight_type, row + sample);
            double false_positives = weight * (1 - label);
            double true_positives = weight * label;
            curve = curve.followed_by(
                {false_positives, true_positives, rank == 0 ? 0 : 0.5 * false_positives * true_positives});
        }
        curve = reduce_block(curve, shared);
        if (thread_id() == 0) {
            p.chunks[chunk] = curve;
        }
    }
}

KERNEL(auc_reduce, 1) {
    SHARED Curve shared[THREADS];
    u64 chunks_per_task = (p.samples + CHUNK - 1) / CHUNK;
    u64 chunks_per_thread = (chunks_per_task + THREADS - 1) / THREADS;
    for (u64 task = block_id(); task < p.tasks; task += block_count()) {
        Curve curve = {};
        for (u64 chunk = thread_id() * chunks_per_thread;
             chunk < min((thread_id() + 1) * chunks_per_thread, chunks_per_task); ++chunk) {
            curve = curve.followed_by(p.chunks[task * chunks_per_task + chunk]);
        }
        curve = reduce_block(curve, shared);
        double all_pairs = curve.false_positives * curve.true_positives;
        if (thread_id() == 0) {
            store_real(p.areas, p.area_type, task, all_pairs == 0 ? 0.5 : curve.area / all_pairs);
        }
    }
}
