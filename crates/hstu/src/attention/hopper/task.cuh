// What a block of `attention_hopper.cu` works on: a tile of rows of one head, which meets its columns step by step.
#pragma once
#include "problem.cuh"
#include "tma.cuh"
#include "wgmma.cuh"
#include "work.cuh"

STRUCT(TensorMaps);
STRUCT(HopperParams);

// The columns of a step. Twice as many are no faster.
constexpr u32 STEP = BOX;
constexpr u32 TILE_ROWS = CONSUMERS * BOX;
constexpr bool SOFTMAX = SCORE == Score::Softmax;

// The result that a task makes. `Keys` makes the values' gradient too, unless `SEPARATE_VALUES`.
enum class Pass : u32 { Output, Queries, Keys, Values, Finished };

// Whether the rows are keys and the columns queries, and not the other way round.
CONSTEXPR bool by_key(Pass pass) { return BACKWARD && pass >= Pass::Keys; }
// Whether the pass sums the gradients of the scores times the columns' first operand.
CONSTEXPR bool sums_gradients(Pass pass) { return BACKWARD && pass != Pass::Values; }
// Whether it sums the weights times their second operand.
CONSTEXPR bool sums_weights(Pass pass) { return pass == Pass::Keys ? !SEPARATE_VALUES : pass != Pass::Queries; }

// The steps that one consumer takes part in, and those among them that need no mask.
struct Span {
    Interval steps;
    Interval whole;
};

// The tokens of a sequence's queries or keys.
struct Tokens {
    i32 start;
    i32 count;

    // Where a ragged tensor map has one of them. It ends with the last, so TMA neither reads nor writes later tokens.
    DEVICE Coordinates5 at(i32 token, u32 head) const {
        return {{0, WINDOW - count + token, (u32)(start + count), head, WINDOW}};
    }
};

DEVICE Tokens tokens_of(const Sequence& sequence, bool of_keys) {
    return of_keys ? Tokens{sequence.key_start, sequence.keys} : Tokens{sequence.query_start, sequence.queries};
}

struct Task {
    Sequence sequence;
    Span spans[CONSUMERS];
    TileWalk<STEP> walk;
    Pass pass;
    u32 head;
    // It is negative where the first consumers have no rows.
    i32 first_row;

    DEVICE i32 first_row_of(u32 consumer) const { return first_row + consumer * BOX; }
};

// A step's keys come either from pages or from the call's own tensors. So with pages, the targets' columns are their
// keys plus this, which takes them to a new step.
DEVICE i32 target_padding(const Sequence& sequence) { return PAGED ? -sequence.history & (STEP - 1) : 0; }

// At least the columns that any of these rows sees, and for one row exactly those.
DEVICE IntervalSet columns_of(const Mask& mask, Interval rows, bool rows_are_keys) {
    if (rows_are_keys) {
        return mask.queries_of_any(rows);
    }
    IntervalSet set = mask.keys_of_any(rows);
    Interval& targets = set.parts[1];
    targets = {targets.begin + target_padding(mask.sequence), targets.end + target_padding(mask.sequence)};
    return set;
}
