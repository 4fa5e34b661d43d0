import threading
from collections.abc import Mapping, Sequence

import pytest
import torch

from support import models
from support.tensors import assert_same, lazy, written
from weightloom import core
from weightloom.core.engine import CHUNK, Step, memory, run_steps
from weightloom.core.engine.plan import plan
from weightloom.core.model.dtypes import FP32
from weightloom.core.model.tensor import PlainTensor
from weightloom.core.steps.functions import Whole
from weightloom.core.steps.pieces import Pieces
from weightloom.core.steps.sums import WeightedSum

KEY = "blocks.0.a.weight"


class Counting(Step):
    """Passes its input on, or counts upwards, and records how much it was asked for."""

    def __init__(self, numel, *inputs):
        super().__init__(numel, torch.float32, "test", inputs)
        self.filled = 0

    def fill(self, out, start, given, work):
        self.filled += len(out)
        out.copy_(given[0] if given else torch.arange(start, start + len(out)))


def state_dict_of(step):
    return core.StateDict({KEY: PlainTensor((1, step.numel), FP32, step)})


def collect(outputs, **options):
    results = {key: torch.empty(step.numel) for key, step in outputs.items()}
    run_steps(outputs, lambda key, start, chunk: results[key][start : start + len(chunk)].copy_(chunk), **options)
    return results


def test_a_result_is_computed_once_however_many_use_it():
    counters = [Counting(CHUNK + 5)]
    for level in range(12):
        shared = state_dict_of(counters[-1])
        other = core.quantize(shared) if level % 2 else shared  # a whole step, or a second chunked user
        counters.append(Counting(CHUNK + 5, core.merge([shared, other], [1, 3]).tensors[KEY].values))
    core.to_tensors(core.quantize(state_dict_of(counters[-1])))
    assert {counter.filled for counter in counters} == {CHUNK + 5}


def test_outputs_that_share_a_step_are_made_together():
    source = Counting(10)
    doubled = Counting(10, WeightedSum([(source, 2.0)], "test"))
    results = collect({"a": Pieces([(doubled, 0, 3)], "test"), "b": Pieces([(doubled, 3, 10)], "test"), "c": doubled})
    assert torch.cat([results["a"], results["b"]]).tolist() == results["c"].tolist() == list(range(0, 20, 2))
    assert source.filled == doubled.filled == 10


def test_pieces_cross_chunk_boundaries():
    source, spans = Counting(3 * CHUNK), [(2 * CHUNK - 7, 3 * CHUNK), (5, 9), (0, CHUNK + 3)]
    result = collect({"a": Pieces([(source, *span) for span in spans], "test")})["a"]
    assert torch.equal(result, torch.cat([torch.arange(*span) for span in spans]).float())


def test_a_long_chain_needs_no_recursion_and_few_buffers(monkeypatch):
    buffers = []
    monkeypatch.setattr(
        memory.Buffer, "view", lambda self, *it, view=memory.Buffer.view: buffers.append(self) or view(self, *it)
    )
    result = lazy({"w": torch.zeros(4)})
    for _ in range(1500):
        result = core.merge([lazy({"w": torch.ones(4)}), result], normalize=False)
    assert core.to_tensors(result)["w"].tolist() == [1500] * 4
    assert len(set(buffers)) < 8


def test_held_memory_does_not_grow_with_the_depth():
    def held_bytes(depth):
        result = state_dict_of(Counting(4096))
        for _ in range(depth):
            result = core.merge([result, core.quantize(result)])
        return plan([result.tensors[KEY].stored]).held_bytes

    assert held_bytes(30) < 1.2 * held_bytes(3)


@pytest.mark.parametrize(("budget", "most_at_once"), [(100, 1), (100_000, 2)])
def test_whole_steps_share_a_budget_and_an_oversized_one_runs_alone(budget, most_at_once, monkeypatch):
    monkeypatch.setattr(memory, "HELD_BUDGET", budget)
    inside, seen = [], []

    def total(values):
        inside.append(1)
        threading.Event().wait(0.02)
        seen.append(len(inside))
        inside.pop()
        return values[:1000].sum()

    results = collect({str(n): Whole(total, [Counting(10_000)], 1, "test") for n in range(12)}, workers=4)
    assert {result.item() for result in results.values()} == {499_500}
    assert max(seen) == most_at_once


class Meeting(Counting):
    """Its first two ranges are computed at the same time, or never, and the first ends last."""

    def __init__(self, numel, faults=()):
        super().__init__(numel)
        self.both, self.faults = threading.Barrier(2, timeout=20), faults

    def fill(self, out, start, given, work):
        if start < 2 * CHUNK:
            self.both.wait()
            threading.Event().wait(0.05 * (start == 0))
        if start // CHUNK in self.faults:
            raise core.WeightloomError(f"range {start // CHUNK}")
        super().fill(out, start, given, work)


def test_workers_share_one_tensor_and_hand_its_chunks_on_in_order():
    starts = []
    run_steps({"a": Meeting(5 * CHUNK)}, lambda key, start, chunk: starts.append((start, int(chunk[0]))), workers=3)
    assert starts == [(n * CHUNK, n * CHUNK) for n in range(5)]


def test_a_shared_pass_raises_the_error_of_its_earliest_range():
    with pytest.raises(core.WeightloomError, match="range 0"):
        collect({"a": Meeting(5 * CHUNK, faults=(0, 1))}, workers=3)


@pytest.mark.parametrize("kernels", ["never", "always"])
def test_one_large_tensor_gives_the_same_bytes_and_figures_on_any_number_of_workers(kernels, tmp_path, monkeypatch):
    monkeypatch.setenv("WEIGHTLOOM_KERNELS", kernels)
    a, b, c = (lazy({KEY: torch.randn(2600, 1024).bfloat16()}) for _ in range(3))
    merged = core.blend(core.merge_deltas(a, [b, c], density=0.3), core.quantize(c), 0.3, "slerp")
    results = []
    for workers in (1, 5):
        saved = core.save(core.quantize(merged), tmp_path / f"{workers}" / "x", format="pytorch", workers=workers)
        results.append((saved.path.read_bytes(), saved.report.rows[1:], core.compare(a, merged, workers=workers).total))
    assert results[0] == results[1]


def in_new_thread():
    counts = []
    thread = threading.Thread(target=lambda: counts.append(torch.get_num_threads()))
    thread.start()
    thread.join()
    return counts[0]


def test_streams_that_start_at_once_leave_the_thread_settings_alone():
    together, in_workers, in_callers = threading.Barrier(6), set(), set()

    def start():
        together.wait()
        run_steps({"a": Counting(1)}, lambda *_: in_workers.add(torch.get_num_threads()), workers=4)
        in_callers.add(torch.get_num_threads())

    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        for _ in range(30):
            callers = [threading.Thread(target=start) for _ in range(together.parties)]
            for caller in callers:
                caller.start()
            for caller in callers:
                caller.join()
        assert (in_workers, in_callers, in_new_thread()) == ({1}, {3}, 3)
    finally:
        torch.set_num_threads(before)


def test_the_process_keeps_its_thread_settings():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        in_worker = []
        run_steps({"a": Counting(1)}, lambda *_: in_worker.append(torch.get_num_threads()))
        assert (in_worker, torch.get_num_threads(), in_new_thread()) == ([1], 3, 3)
    finally:
        torch.set_num_threads(before)


def test_progress_counts_bytes_and_can_cancel():
    seen = []
    collect({"a": Counting(CHUNK + 1)}, progress=lambda *state: seen.append(state))
    assert seen[-1] == (4 * CHUNK + 4, 4 * CHUNK + 4)

    def cancel(done, total):
        raise KeyboardInterrupt

    endless = Counting(10**6 * CHUNK)
    with pytest.raises(KeyboardInterrupt):
        run_steps({"a": endless}, lambda *_: None, cancel)
    assert endless.filled < endless.numel
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("weightloom")]


def test_the_socket_value_is_opaque_and_immutable():
    state_dict = lazy(models.wan())
    assert not isinstance(state_dict, Mapping | Sequence)
    assert repr(state_dict) == "<StateDict memory: 123 tensors, 3.01 MB>"
    with pytest.raises(TypeError):
        state_dict.tensors["new"] = None
    with pytest.raises(AttributeError):
        state_dict.name = "other"


def test_hold_outlives_its_files_and_its_consumers_cannot_change_it(tmp_path):
    path = written(tmp_path / "a.safetensors", models.wan() | {"ids": torch.arange(5), "v_pred": torch.empty(0)})
    quantized = core.quantize(core.merge([core.load(path), lazy(models.wan(1))]))
    expected, held = core.to_tensors(quantized), core.hold(quantized)
    path.unlink()
    for tensor in core.to_tensors(held).values():
        tensor.zero_()
    assert_same(held, expected)
