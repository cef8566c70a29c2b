// Prefix sums of rows of integers in one launch, for up to two independent scans.
//
// A row is cut into at most 512 chunks, and a block takes one. It publishes its chunk's total in the look-back buffer,
// adds up the totals of all chunks before it, and writes its sums: no block waits for more than one step of another.
// Chunks are handed out in order of arrival, so a block waits only for running ones. A chunk of one tile, as in rows of
// up to a million terms, is read once; latency is the limit there. Without a look-back buffer, a block adds up the
// earlier terms itself.
#pragma once
#include "checks.cuh"
#include "scan.cuh"

STRUCT(ScanJob);
STRUCT(DeviceScan);

// A kernel declares one as SHARED.
struct ScanMemory {
    u64 staged[SCAN_TILE + SCAN_THREADS];
    u64 warp_totals[SCAN_THREADS / WARP];
    u32 ticket;
};

// This thread's share of the terms in [first, end).
template <class LoadTerms>
DEVICE u64 thread_total(LoadTerms load_terms, const ScanJob& job, u64 row, u64 first, u64 end) {
    u64 sum = 0;
    for (; first < end; first += SCAN_TILE) {
        i64 terms[SCAN_ITEMS];
        load_terms(job, row, first, end, terms);
#pragma unroll
        for (u32 i = 0; i < SCAN_ITEMS; ++i) {
            sum += terms[i];
        }
    }
    return sum;
}

// Spins until a chunk has published both halves of its total.
DEVICE u64 await_total(const u64* words, u32 tag) {
    for (;;) {
        u64 low = load_relaxed(words);
        u64 high = load_relaxed(words + 1);
        if (low >> 32 == tag && high >> 32 == tag) {
            return high << 32 | (u32)low;
        }
    }
}

// A word of padding after each thread's items avoids bank conflicts.
DEVICE u32 staged_at(u32 position) { return position + position / SCAN_ITEMS; }

// `load_terms(job, row, first, end, terms)` gives this thread's terms, in striped order, of the tile at `first` in the
// row that starts at `row`. Those from `end` on are zero.
template <class LoadTerms> DEVICE void prefix_sums(const DeviceScan& p, ScanMemory& memory, LoadTerms load_terms) {
    u64 chunk = block_id();
    if (p.look_back) {
        if (thread_id() == 0) {
            memory.ticket = atomic_add((u32*)p.look_back, 1);
            if (memory.ticket + 1 == block_count()) {
                store_relaxed(p.look_back, 0);
            }
        }
        sync_block();
        chunk = memory.ticket;
    }
    for (; chunk < p.jobs[0].chunks + p.jobs[1].chunks; chunk += block_count()) {
        bool is_second = chunk >= p.jobs[0].chunks;
        const ScanJob& job = p.jobs[is_second];
        u64 job_chunk = chunk - (is_second ? p.jobs[0].chunks : 0);
        u64 row_number = job.row_chunks == 1 ? job_chunk : (u32)job_chunk / (u32)job.row_chunks;
        u64 earlier = job_chunk - row_number * job.row_chunks;
        u64 row = row_number * job.len;
        u64 begin = earlier * job.chunk_len;
        u64 end = min(begin + job.chunk_len, job.len);

        i64 terms[SCAN_ITEMS];
        load_terms(job, row, begin, end, terms);
        u64 before = 0;
        if (p.look_back && earlier + 1 < job.row_chunks) {
            u64 total = thread_total(load_terms, job, row, begin + SCAN_TILE, end);
#pragma unroll
            for (u32 i = 0; i < SCAN_ITEMS; ++i) {
                total += terms[i];
            }
            total = sum_block<SCAN_THREADS>(total, memory.warp_totals).total;
            if (thread_id() < 2) {
                store_relaxed(p.look_back + 2 + 2 * chunk + thread_id(),
                              (u64)p.tag << 32 | (u32)(total >> 32 * thread_id()));
            }
        }
        if (earlier > 0) {
            if (!p.look_back) {
                before = thread_total(load_terms, job, row, 0, begin);
            } else {
                for (u64 i = thread_id(); i < earlier; i += SCAN_THREADS) {
                    before += await_total(p.look_back + 2 + 2 * (chunk - earlier + i), p.tag);
                }
            }
            before = sum_block<SCAN_THREADS>(before, memory.warp_totals).total;
        }

        u64 sums = job.kind == ScanKind::Complete ? row + row_number + 1 : row;
        if (job.kind == ScanKind::Complete && earlier == 0 && thread_id() == 0) {
            store_key(job.sums, job.wide_sums, sums - 1, 0);
        }
        for (u64 tile = begin; tile < end; tile += SCAN_TILE) {
            if (tile > begin) {
                load_terms(job, row, tile, end, terms);
            }
#pragma unroll
            for (u32 i = 0; i < SCAN_ITEMS; ++i) {
                memory.staged[staged_at(i * SCAN_THREADS + thread_id())] = terms[i];
            }
            sync_block();
            u64* items = memory.staged + staged_at(thread_id() * SCAN_ITEMS);
            u64 inclusive[SCAN_ITEMS];
            u64 sum = 0;
#pragma unroll
            for (u32 i = 0; i < SCAN_ITEMS; ++i) {
                sum += items[i];
                inclusive[i] = sum;
            }
            BlockScan<u64> threads = sum_block<SCAN_THREADS>(sum, memory.warp_totals);
#pragma unroll
            for (u32 i = 0; i < SCAN_ITEMS; ++i) {
                items[i] = before + threads.exclusive + inclusive[i];
            }
            before += threads.total;
            sync_block();
#pragma unroll
            for (u32 i = 0; i < SCAN_ITEMS; ++i) {
                u64 at = tile + i * SCAN_THREADS + thread_id();
                if (at >= end) {
                    break;
                }
                store_key(job.sums, job.wide_sums, sums + at,
                          memory.staged[staged_at(i * SCAN_THREADS + thread_id())] -
                              (job.kind == ScanKind::Exclusive ? terms[i] : 0));
                if (job.indices) {
                    store_key(job.gathered, job.values.wide, at, terms[i]);
                }
            }
        }
        if (job.limit >= 0 && !job.indices && end == job.len && before > (u64)job.limit && thread_id() == 0) {
            p.checks.report(Violation::SumAtMost, job.values.name, 0, (i64)before, job.limit);
        }
    }
}
