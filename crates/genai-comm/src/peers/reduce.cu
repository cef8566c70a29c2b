// All-reduce and reduce-scatter over peer-mapped buffers. The links between the GPUs limit it, so a few small blocks
// suffice, and those of all ranks fit on one GPU together.
//
// The source is `[rows][ranks][shard_len]`, and each rank reduces its shard. A one-shot all-reduce has a single shard,
// which every rank reduces. A shard is cut into 16-byte vectors, and those into chunks that fit a slot of the buffer.
// Blocks take the chunks in a grid-stride loop, a vector to a thread:
//   1. scatter: store each rank's shard of the chunk into that rank's buffer;
//   2. reduce: add up what has arrived, in F32 and in rank order;
//   3. all-gather, for two shots only: store the sums into every rank's buffer, and copy out what has arrived.
//
// An element is read and written by the same thread, so the target may be the source. Once the group has failed,
// nothing is sent and the sums are NaN.
#include "bias.cuh"
#include "channel.cuh"

STRUCT(ReduceParams);

// The coordinates within a shard of a vector of N elements.
template <u32 N> struct ShardVector {
    const ReduceParams& p;
    u64 row;
    u64 column;

    DEVICE static ShardVector at(const ReduceParams& p, u64 index) {
        u64 per_row = (p.shard_len + N - 1) / N;
        u64 row = p.rows == 1 ? 0 : index / per_row;
        return {p, row, (index - row * per_row) * N};
    }

    // Its first element in the source, in the shard of `rank`, and how many of its elements exist there.
    DEVICE u64 start(u32 rank) const { return (row * p.peers.ranks + rank) * p.shard_stride + column; }
    DEVICE i32 count(u32 rank) const {
        return (i32)clamp<i64>(min<i64>(p.shard_len - column, p.len - start(rank)), 0, N);
    }
};

template <u32 N> DEVICE Floats<N> splat(float value) {
    Floats<N> values;
#pragma unroll
    for (u32 i = 0; i < N; ++i) {
        values[i] = value;
    }
    return values;
}

// `(rank + hop) % ranks`. Each rank starts with another receiver, so that all links are in use.
DEVICE u32 receiver_of(const Peers& peers, u32 hop) {
    return peers.rank + hop - (peers.rank + hop >= peers.ranks ? peers.ranks : 0);
}

// All loads are issued before the first store, so that they are in flight together.
template <u32 N>
DEVICE void scatter_vector(const ReduceParams& p, const Channel& channel, u32 dtype, ShardVector<N> vector,
                           u32 offset) {
    FourWords outgoing[MAX_RANKS];
#pragma unroll
    for (u32 hop = 0; hop < MAX_RANKS; ++hop) {
        if (hop >= p.peers.ranks) {
            break;
        }
        if (hop > 0 && p.shard_stride == 0) {
            outgoing[hop] = outgoing[0];
            continue;
        }
        u32 receiver = receiver_of(p.peers, hop);
        const u8* from = p.source + vector.start(receiver) * size_of(dtype);
        Raw<N> raw = load_vector<N>(from, dtype, false, vector.count(receiver));
        outgoing[hop] = {raw.words[0], raw.words[1], raw.words[2], raw.words[3]};
    }
#pragma unroll
    for (u32 hop = 0; hop < MAX_RANKS; ++hop) {
        if (hop < p.peers.ranks) {
            *(FourWords*)(channel.outbox(receiver_of(p.peers, hop)) + offset) = outgoing[hop];
        }
    }
}

template <u32 N> DEVICE Floats<N> reduce_vector(const ReduceParams& p, const Channel& channel, u32 dtype, u32 offset) {
    Raw<N> incoming[MAX_RANKS];
#pragma unroll
    for (u32 sender = 0; sender < MAX_RANKS; ++sender) {
        incoming[sender] = load_vector<N>(channel.inbox(sender) + offset, dtype, true, sender < p.peers.ranks ? N : 0);
    }
    Floats<N> sums = splat<N>(-0.0f);
#pragma unroll
    for (u32 sender = 0; sender < MAX_RANKS; ++sender) {
        if (sender >= p.peers.ranks) {
            break;
        }
#pragma unroll
        for (u32 i = 0; i < N; ++i) {
            sums[i] += incoming[sender].get(dtype, i);
        }
    }
    return sums;
}

template <u32 N> DEVICE void reduce_chunk(const ReduceParams& p, Channel& channel, u32 dtype, u64 first, u32 vectors) {
    const Floats<N> nans = splat<N>(as_float(0x7FFFFFFF));
    u32 rank = p.peers.rank;
    u32 ranks = p.peers.ranks;
    for (u32 i = thread_id(); i < vectors && channel.is_healthy; i += THREADS) {
        scatter_vector<N>(p, channel, dtype, ShardVector<N>::at(p, first + i), i * VECTOR_BYTES);
    }
    channel.barrier();

    for (u32 i = thread_id(); i < vectors; i += THREADS) {
        ShardVector<N> vector = ShardVector<N>::at(p, first + i);
        Floats<N> sums = channel.is_healthy ? reduce_vector<N>(p, channel, dtype, i * VECTOR_BYTES) : nans;
        p.bias.add_to(sums, dtype, vector.start(rank), vector.count(rank));
        if (!p.all_gather) {
            u8* to = p.target + (vector.row * p.shard_len + vector.column) * size_of(dtype);
            store_vector(to, dtype, false, vector.count(rank), sums);
        }
        for (u32 hop = 0; hop < ranks && p.all_gather && channel.is_healthy; ++hop) {
            store_vector(channel.outbox(receiver_of(p.peers, hop)) + i * VECTOR_BYTES, dtype, true, N, sums);
        }
    }
    if (!p.all_gather) {
        return;
    }
    channel.barrier();

    for (u32 i = thread_id(); i < vectors; i += THREADS) {
        ShardVector<N> vector = ShardVector<N>::at(p, first + i);
        for (u32 sender = 0; sender < ranks; ++sender) {
            Floats<N> sums =
                channel.is_healthy ? load_floats<N>(channel.inbox(sender) + i * VECTOR_BYTES, dtype, true, N) : nans;
            store_vector(p.target + vector.start(sender) * size_of(dtype), dtype, false, vector.count(sender), sums);
        }
    }
}

KERNEL(reduce_over_peers, 2) {
    SHARED u64 failure;
    Channel channel = Channel::open(p.peers, &failure);
    u32 vector_len = VECTOR_BYTES / size_of(p.dtype);
    u64 vectors = p.rows * ((p.shard_len + vector_len - 1) / vector_len);
    // A rank with nothing to reduce still takes a step, and so learns whether the others agree.
    if (vectors == 0) {
        channel.barrier();
    }
    for (u64 first = (u64)block_id() * p.chunk_vectors; first < vectors;
         first += (u64)block_count() * p.chunk_vectors) {
        u32 count = (u32)min<u64>(p.chunk_vectors, vectors - first);
        if (p.dtype == F32) {
            reduce_chunk<4>(p, channel, F32, first, count);
        } else {
            reduce_chunk<8>(p, channel, p.dtype == F16 ? F16 : BF16, first, count);
        }
    }
    channel.close();
}
