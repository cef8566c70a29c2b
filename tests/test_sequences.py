"""Random sequences of what programs do to a module. On every tier it must give the bits of a plain table.

The plain table is on the device, and only ever sees writes and updates. An accumulation reaches it as one large batch,
and it returns to a checkpoint by replaying its history.
"""

import copy
import gc
import io
import itertools
import os
import pickle
import random

import pytest
import tables
import torch
from conftest import off_the_emulator
from fbgemm_gpu.tbe.ssd import SSDTableBatchedEmbeddingBags
from tables import noise, tbe
from torch.testing import assert_close

SHAPES = [(120, 8), (9, 16), (70, 8)]
BAGS, LENGTH, WIDTH = 6, 3, 32
SEEDS = 20 if os.environ.get("FBGEMM_RS_FULL") or torch.cuda.is_available() else 5
MOVES = 50

TIERS = {
    "device": None,
    "managed": ["MANAGED"] * 3,
    "cached": ["MANAGED_CACHING"] * 3,
    "mixed": ["MANAGED_CACHING", "DEVICE", "MANAGED"],
}
ROWWISE = {"optimizer": "EXACT_ROWWISE_ADAGRAD", "weight_decay": 0.1}
OPTIMIZERS = {
    "adam": {"optimizer": "ADAM", "dtype": "FP16"},
    "counts": {
        **ROWWISE,
        "dtype": "BF16",
        "weight_decay_mode": tbe.WeightDecayMode.COUNTER,
        "counter_based_regularization": tbe.CounterBasedRegularizationDefinition(
            tbe.CounterWeightDecayMode.DECOUPLE, 3, 1, 0.5, tbe.LearningRateMode(0), max_counter_update_freq=2
        ),
    },
    "global-decay": {
        **ROWWISE,
        "weight_decay_mode": tbe.WeightDecayMode.DECOUPLE_GLOBAL,
        "global_weight_decay": tbe.GlobalWeightDecayDefinition(),
    },
}


def same(found, expected):
    assert_close(found, expected, rtol=0, atol=0, check_device=False)


class Plain:
    def __init__(self, device, options, steps):
        self._make, self._steps = lambda: tables.split(device, SHAPES, **options), steps
        self.restore([])

    def restore(self, history):
        torch.manual_seed(0)
        self.module, self.history, self.pending = self._make(), [], []
        for event in history:
            self.do(*event)

    def do(self, name, *arguments):
        self.history.append((name, *arguments))
        getattr(self, name)(*arguments)

    def look_up(self, indices, training):
        with torch.no_grad():
            return self.module.train(training)(*lists(indices))

    def write(self, table, rows, values):
        self.module.split_embedding_weights()[table][rows] = values.to(self.module.current_device)

    def backward(self, indices, gradient):
        self.pending.append((indices, gradient))
        if len(self.pending) == self._steps:
            self.apply()

    def apply(self):
        if self.pending:
            indices, gradients = zip(*self.pending, strict=True)
            self.module.train()(*lists(torch.cat(indices, 1))).backward(torch.cat(gradients))
            self.pending = []


def lists(indices):
    return indices.view(-1), torch.arange(0, indices.numel() + 1, LENGTH, device=indices.device)


class Walk:
    """Each public method is a move."""

    def __init__(self, device, tier, options, seed):
        self.device, self.tier, self.options, self.random = device, tier, options, random.Random(seed)
        self.steps = self.random.choice([1, 1, 3])
        self.plain = Plain(device, options, self.steps)
        self.prefetched, self.open, self.saved = [], [], None
        torch.manual_seed(0)
        self._take(self._first())

    def run(self):
        moves = [name for name in vars(Walk) if name[0] != "_" and name != "run"]
        done = []
        try:
            for _ in range(MOVES):
                done.append(self.random.choice([*moves, *["train", "forward", "backward", "prefetch"] * 2]))
                getattr(self, done[-1])()
            self.apply()
            self.train()
            self.read()
        except Exception as error:
            raise AssertionError(f"after {done}, accumulating {self.steps}") from error

    def _new(self, **more):
        options = {"cache_sets": 1, "gradient_accumulation_steps": self.steps, **self.options, **more}
        return tables.split(self.device, SHAPES, locations=TIERS[self.tier], **options)

    _first = _new

    def _take(self, module):
        """Views and a `state_dict` are taken at once, and used much later."""
        self.module, self.open = module, []
        self.views, self.early_state = self._views(), module.state_dict()
        # Modules that are made from now on must get their rounding noise from what they load.
        torch.manual_seed(self.random.getrandbits(32))

    def _views(self):
        return self.module.split_embedding_weights()

    def _noise(self, *shape):
        return noise(shape, self.random.getrandbits(32)).to(tables.torch_device(self.device))

    def _fresh_batch(self):
        rows = [[self.random.randrange(rows) for _ in range(BAGS * LENGTH)] for rows, _ in SHAPES]
        return torch.tensor(rows, device=tables.torch_device(self.device))

    def _batch(self):
        if self.prefetched and self.random.random() < 0.7:
            return self.prefetched.pop(self.random.choice([0, 0, -1]))
        return self._fresh_batch()

    def forward(self):
        indices = self._batch()
        output = self.module.train()(*lists(indices))
        same(output, self.plain.look_up(indices, True))
        self.open.append((indices, output))

    def backward(self, position=None):
        if self.open:
            indices, output = self.open.pop(self.random.randrange(len(self.open)) if position is None else position)
            gradient = self._noise(BAGS, WIDTH)
            output.backward(gradient)
            self.plain.do("backward", indices, gradient)

    def train(self):
        self.forward()
        self.backward(-1)

    def apply(self):
        self.module.apply_accumulated_gradients()
        self.plain.do("apply")

    def evaluate(self):
        indices, training = self._batch(), self.random.random() < 0.3
        with torch.set_grad_enabled(self.random.random() < 0.3):
            same(self.module.train(training)(*lists(indices)), self.plain.look_up(indices, training))

    def fail(self):
        indices, offsets = lists(self._fresh_batch())
        with pytest.raises(RuntimeError, match="`offsets`"):
            self.module.train()(indices, offsets[1:])

    def prefetch(self):
        self.prefetched.append(self._fresh_batch())
        self.module.prefetch(*lists(self.prefetched[-1]))

    def drop(self):
        del self.random.choice([self.prefetched, self.open])[:1]

    def reset_cache(self):
        self.random.choice([self.module.reset_cache_states, self.module.flush])()

    def read(self):
        views = self.random.choice([self.views, self._views()])
        same([view.clone() for view in views], self.plain.module.split_embedding_weights())
        states = [[state.clone() for state in own] for own in self.module.split_optimizer_states()]
        same(states, self.plain.module.split_optimizer_states())

    def write(self):
        table = self.random.randrange(len(SHAPES))
        view, first = self.random.choice([self.views, self._views()])[table], self.random.randrange(5)
        values = self._noise(SHAPES[table][0] // 2, SHAPES[table][1]).to(view.dtype)
        view.narrow(0, first, len(values)).copy_(values)
        self.plain.do("write", table, slice(first, first + len(values)), values)

    def save(self):
        is_current = not self.plain.pending and self.random.random() < 0.5
        state = self.early_state if is_current else self.module.state_dict()
        torch.save(state, file := io.BytesIO())
        self.saved = file.getvalue(), list(self.plain.history), self.tier

    def load(self):
        if self.saved is None:
            return
        file, history, tier = self.saved
        state = torch.load(io.BytesIO(file))
        self.plain.restore(history)
        if self.random.random() < 0.5:
            self._take(self._new())
        in_place = self.module.state_dict()
        if tier == self.tier and not self.plain.pending and self.random.random() < 0.5:
            for key in in_place.keys() & state.keys():
                in_place[key].copy_(state[key])
        else:
            self.module.load_state_dict(state)

    def copy(self):
        def through_file(module):
            torch.save(module, file := io.BytesIO())
            return torch.load(io.BytesIO(file.getvalue()), weights_only=False)

        original = self.module
        ways = [copy.deepcopy, through_file, lambda module: pickle.loads(pickle.dumps(module))]
        self._take(self.random.choice(ways)(original))
        original.init_embedding_weights_uniform(5, 6)

    def move(self):
        """To the CPU and back, or through the meta device to any tier."""
        device, way = tables.torch_device(self.device), self.random.randrange(3)
        if way == 0:
            self.module.cpu()
            same(self._views(), self.plain.module.split_embedding_weights())
            return self._take(self.module.to(device))
        state, self.tier = self.module.state_dict(), self.random.choice(list(TIERS))
        module = self._new(device="meta")
        (module if way == 1 else module.to_empty(device=device)).load_state_dict(state, assign=way == 1)
        self._take(module)


class StoredWalk(Walk):
    def __init__(self, folder, *arguments):
        self.folders = (str(folder / str(number)) for number in itertools.count())
        super().__init__(*arguments)

    def _new(self, folder=None):
        types = {"optimizer": tbe.OptimType.ADAM, "weights_precision": tbe.SparseType.FP16}
        settings = {"learning_rate": 0.1, "eps": 0.05, "gradient_accumulation_steps": self.steps, **types}
        # Less than a batch, some of the rows, or all.
        sets = self.random.choice([1, 3, 7])
        return SSDTableBatchedEmbeddingBags(SHAPES, None, sets, folder or next(self.folders), **settings)

    def _first(self):
        module = self._new()
        for view, table in zip(
            module.split_embedding_weights()[0], self.plain.module.split_embedding_weights(), strict=True
        ):
            view.copy_(table)
        return module

    def _views(self):
        return self.module.split_embedding_weights()[0]

    def _end_accumulation(self):
        if self.plain.pending:
            with pytest.raises(RuntimeError, match="`apply_accumulated_gradients`"):
                self.random.choice([self.module.flush, lambda: copy.deepcopy(self.early_state)])()
            self.apply()

    def reset_cache(self):
        self.module.clear_cache()

    def save(self):
        self._end_accumulation()
        super().save()

    def load(self):
        if self.saved is not None:
            file, history, _ = self.saved
            self.plain.restore(history)
            if self.random.random() < 0.5:
                self._take(self._new())
            self.module.load_state_dict(torch.load(io.BytesIO(file)))

    def copy(self):
        self._end_accumulation()
        original = self.module
        self._take(self.random.choice([copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])(original))
        original.split_embedding_weights()[0][0].copy_(torch.tensor(5.0))

    def move(self):
        """Through the folder."""
        self._end_accumulation()
        self.module.flush()
        folder = self.module.ssd_directory
        self.module = self.views = self.open = self.early_state = None
        gc.collect()
        self._take(self._new(folder))


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_tables_on_the_cpu(optimizer):
    for seed in range(4 * SEEDS):
        Walk("cpu", "device", OPTIMIZERS[optimizer], seed).run()


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("tier", TIERS)
def test_tables_of_a_gpu(any_gpu, tier, optimizer):
    for seed in range(SEEDS):
        Walk(any_gpu, tier, OPTIMIZERS[optimizer], f"{tier} {optimizer} {seed}").run()


def test_stored_tables(any_device, tmp_path, monkeypatch):
    if any_device == "emulator":
        for name in ("stored_read", "stored_write", "stored_rows", "stored_retain"):
            monkeypatch.setattr(torch.ops.fbgemm_rs, name, off_the_emulator(getattr(torch.ops.fbgemm_rs, name)))
    for seed in range(SEEDS):
        StoredWalk(tmp_path / str(seed), any_device, "stored", OPTIMIZERS["adam"], seed).run()
