// All-reduce and reduce-scatter over peer-mapped buffers.
//
// The source is `[rows][ranks][width]`, of which each rank sums its share, or for a one-shot all-reduce one share that
// all sum. A share is cut into units of 16 bytes, and those into pieces that fit a slot. A block takes every
// `block_count()`th piece, and for each it sends the ranks their shares, and adds up what it got in rank order, in
// F32. A two-shot all-reduce then sends all ranks the sums. The links limit it, so a few small blocks suffice, and
// those of all ranks fit on one GPU together.
//
// An element is read and written by the same thread, so the target may be the source. Once the group has failed,
// nothing is sent and the sums are NaN.
#include "bias.cuh"
#include "channel.cuh"

constexpr u32 THREADS = 256;
constexpr u32 UNIT = 16;

struct Reduce {
    Peers peers;
    const u8* source;
    u8* target;
    Bias bias;
    // Of the source. It may end before its last shares do.
    u64 len;
    u64 rows;
    u64 width;
    // From a rank's share to the next one's: `width`, or zero.
    u64 share_step;
    u32 piece_units;
    u32 type;
    u32 gathers;
};

// A unit of N elements.
template <u32 N> struct Unit {
    const Reduce& p;
    u64 row;
    u64 column;

    DEVICE static Unit at(const Reduce& p, u64 unit) {
        u64 per_row = (p.width + N - 1) / N;
        u64 row = p.rows == 1 ? 0 : unit / per_row;
        return {p, row, (unit - row * per_row) * N};
    }

    // Where it is in the source, in the share of `rank`.
    DEVICE u64 start(u32 rank) const { return (row * p.peers.ranks + rank) * p.share_step + column; }
    DEVICE i32 count(u32 rank) const { return (i32)clamp<i64>(min<i64>(p.width - column, p.len - start(rank)), 0, N); }
};

template <u32 N> DEVICE Floats<N> all_of(float value) {
    Floats<N> values;
#pragma unroll
    for (u32 i = 0; i < N; ++i) {
        values[i] = value;
    }
    return values;
}

// Each rank starts with another receiver, so that all links are in use.
DEVICE u32 receiver_of(const Peers& peers, u32 turn) {
    return peers.rank + turn - (peers.rank + turn >= peers.ranks ? peers.ranks : 0);
}

template <u32 N> DEVICE void send_shares(const Reduce& p, const Channel& channel, u32 type, Unit<N> unit, u32 offset) {
    FourWords shares[MAX_RANKS];
#pragma unroll
    for (u32 turn = 0; turn < MAX_RANKS; ++turn) {
        if (turn >= p.peers.ranks) {
            break;
        }
        if (turn > 0 && p.share_step == 0) {
            shares[turn] = shares[0];
            continue;
        }
        u32 receiver = receiver_of(p.peers, turn);
        Raw<N> run = load_vector<N>(p.source + unit.start(receiver) * size_of(type), type, false, unit.count(receiver));
        shares[turn] = {run.words[0], run.words[1], run.words[2], run.words[3]};
    }
#pragma unroll
    for (u32 turn = 0; turn < MAX_RANKS; ++turn) {
        if (turn < p.peers.ranks) {
            *(FourWords*)(channel.outbox(receiver_of(p.peers, turn)) + offset) = shares[turn];
        }
    }
}

template <u32 N> DEVICE Floats<N> sum_of_inbox(const Reduce& p, const Channel& channel, u32 type, u32 offset) {
    Raw<N> runs[MAX_RANKS];
#pragma unroll
    for (u32 sender = 0; sender < MAX_RANKS; ++sender) {
        runs[sender] = load_vector<N>(channel.inbox(sender) + offset, type, true, sender < p.peers.ranks ? N : 0);
    }
    Floats<N> sums = all_of<N>(-0.0f);
#pragma unroll
    for (u32 sender = 0; sender < MAX_RANKS; ++sender) {
        if (sender >= p.peers.ranks) {
            break;
        }
#pragma unroll
        for (u32 i = 0; i < N; ++i) {
            sums[i] += runs[sender].get(type, i);
        }
    }
    return sums;
}

template <u32 N> DEVICE void reduce_piece(const Reduce& p, Channel& channel, u32 type, u64 first, u32 units) {
    const Floats<N> no_numbers = all_of<N>(as_float(0x7FFFFFFF));
    u32 rank = p.peers.rank;
    u32 ranks = p.peers.ranks;
    for (u32 i = thread_id(); i < units && channel.works; i += THREADS) {
        send_shares<N>(p, channel, type, Unit<N>::at(p, first + i), i * UNIT);
    }
    channel.exchange();

    for (u32 i = thread_id(); i < units; i += THREADS) {
        Unit<N> unit = Unit<N>::at(p, first + i);
        Floats<N> sums = channel.works ? sum_of_inbox<N>(p, channel, type, i * UNIT) : no_numbers;
        p.bias.add_to(sums, type, unit.start(rank), unit.count(rank));
        if (!p.gathers) {
            store_vector(p.target + (unit.row * p.width + unit.column) * size_of(type), type, false, unit.count(rank),
                         sums);
        }
        for (u32 turn = 0; turn < ranks && p.gathers && channel.works; ++turn) {
            store_vector(channel.outbox(receiver_of(p.peers, turn)) + i * UNIT, type, true, N, sums);
        }
    }
    if (!p.gathers) {
        return;
    }
    channel.exchange();

    for (u32 i = thread_id(); i < units; i += THREADS) {
        Unit<N> unit = Unit<N>::at(p, first + i);
        for (u32 sender = 0; sender < ranks; ++sender) {
            Floats<N> sums =
                channel.works ? load_floats<N>(channel.inbox(sender) + i * UNIT, type, true, N) : no_numbers;
            store_vector(p.target + unit.start(sender) * size_of(type), type, false, unit.count(sender), sums);
        }
    }
}

UNTYPED_KERNEL(reduce_over_peers, THREADS, 2, Reduce) {
    SHARED u64 failure;
    Channel channel = Channel::open(p.peers, &failure);
    u32 per_unit = UNIT / size_of(p.type);
    u64 units = p.rows * ((p.width + per_unit - 1) / per_unit);
    // A rank with nothing to sum still takes a step, and so learns whether the others agree.
    if (units == 0) {
        channel.exchange();
    }
    for (u64 first = (u64)block_id() * p.piece_units; first < units; first += (u64)block_count() * p.piece_units) {
        u32 count = (u32)min<u64>(p.piece_units, units - first);
        if (p.type == F32) {
            reduce_piece<4>(p, channel, F32, first, count);
        } else {
            reduce_piece<8>(p, channel, p.type == F16 ? F16 : BF16, first, count);
        }
    }
    channel.close();
}
