"""The store of tuned Configs, and the search that fills it."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest

from gpukit.backends.base import no_progress
from gpukit.backends.sampling import THOROUGH
from gpukit.backends.timing import Timing
from gpukit.bench import candidates, estimates, tune
from gpukit.bench.configs import Case, read_config
from gpukit.bench.gpu_bench import Measurement
from gpukit.dtypes import F16, F32
from gpukit.errors import DeviceError
from gpukit.files.records import rebuild
from gpukit.findings import Finding
from gpukit.ops import OPS
from gpukit.runtime.jobs import Job
from gpukit.runtime.operands import expected_layouts
from gpukit.runtime.tuning_store import Slot, planned, tuned
from gpukit.targets import TARGETS
from gpukit.verify.verifier import Verdict
from tests.cli.calling import made_up_estimate

GPU, TARGET = "NVIDIA A100/80GB", TARGETS["sm_80"]
CASE = Case("rows", "", OPS["softmax"], {"rows": 8, "cols": 256}, None)
PROBLEM = CASE.problem()
DEFAULT = Job.of(PROBLEM, TARGET).config
OTHER = replace(DEFAULT, share=replace(DEFAULT.share, team=32, vectors=2, rows=2))


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUKIT_CACHE_DIR", str(tmp_path))


def slot(problem=PROBLEM, variant=None, layouts=None):
    return Slot.of(problem, TARGET, variant, layouts or problem.layouts(), GPU)


def chosen(problem=PROBLEM, variant=None, gpu=GPU, target=TARGET):
    return planned(problem, target, variant, problem.layouts(), gpu).config


def test_a_winner_serves_its_gpu_and_its_class_of_shapes():
    slot().write(asdict(OTHER))
    assert chosen() == chosen(variant="On_Chip") == chosen(replace(PROBLEM, rows=7, cols=200, scale=2.0)) == OTHER
    assert chosen(gpu=None) == chosen(gpu="T4") == chosen(target=TARGETS["sm_75"]) == DEFAULT != OTHER
    assert chosen(variant="naive").variant == "naive"
    for changes in ({"cols": 128}, {"cols": 255}, {"rows": 9}, {"dtype": F16}, {"causal": True}, {"mask": "random"}):
        assert tuned(replace(PROBLEM, **changes), TARGET, None, None, GPU) is None


def test_the_winner_of_one_variant_does_not_replace_the_default():
    slot(variant="naive").write({"variant": "naive"})
    assert chosen() == DEFAULT


@pytest.mark.parametrize(
    ("op", "options", "of_arrays"),
    [
        ("ger", {"m": 8, "n": 64, "order": "col", "lda": 16, "incx": 2, "alpha": 3.0}, {}),
        ("softmax", {"mask": "padding", "causal": True}, {"causal": True}),
        ("attention", {"kv_len": (5,), "causal": True, "window": 100}, {"causal": True, "window": 120}),
        ("contract", {"sizes": OPS["contract"].options()["sizes"].parse("sizes", "i=8,k=16")}, {}),
        ("permute", {"shape": (4, 8, 16), "axes": (2, 0, 1)}, {"axes": (2, 0, 1)}),
    ],
)
def test_a_call_on_arrays_falls_in_the_class_of_the_case_that_was_tuned(op, options, of_arrays):
    case, arrays = OPS[op].create(options, {}), {}
    for name in set(case.inputs + case.side_inputs) & set(layouts := case.layouts()):
        dtype, strides = layouts[name].dtype, np.array(layouts[name].strides)
        arrays[name] = np.ndarray(layouts[name].shape, dtype.numpy, np.zeros(2**20, np.uint8), 0, strides * dtype.size)
    call = OPS[op].create(of_arrays, arrays)
    assert slot(call, layouts=expected_layouts(call, arrays)) == slot(case)


def test_permutations_of_a_cube_are_apart():
    assert len({slot(OPS["permute"](F32, (8, 8, 8), axes)) for axes in ((0, 2, 1), (2, 1, 0))}) == 2


@pytest.mark.parametrize("path", sorted((Path(__file__).parents[2] / "configs").glob("*.yaml")), ids=lambda p: p.stem)
def test_every_candidate_comes_back_from_json(path):
    for problem in (case.problem() for case in read_config(path)):
        for config in problem.candidates(problem.layouts(), TARGETS["sm_90"]):
            assert rebuild(type(config), json.loads(json.dumps(asdict(config)))) == config


def test_an_entry_of_the_first_release_is_still_used():
    slot().path.parent.mkdir(parents=True)
    shutil.copy(Path(__file__).parents[1] / "saved" / "softmax-tuned.json", slot().path)
    assert chosen() == OTHER


def test_an_entry_from_before_flat_rows_does_not_become_flat():
    problem = OPS["softmax"].create({"dtype": F16, "rows": 200, "cols": 99}, {})
    share = {"width": 4, "ragged": True, "team": 8, "vectors": 3, "rows": 2, "blocks": 1, "stashed": 0}
    slot(problem).write({"variant": "on-chip", "share": share, "index_bits": 32})
    assert Job.of(problem, TARGET).config.share.flat
    assert asdict(chosen(problem).share) == {**share, "splits": 1, "flat": False, "realigned": False}
    slot(problem).write({"variant": "on-chip", "share": {**share, "flat": True}})  # which breaks a rule of --set
    assert tuned(problem, TARGET, None, None, GPU) is None


def test_a_new_field_is_off_and_a_retired_one_is_ignored():
    slot().write({"variant": "on-chip", "retired": 1, "share": {"width": 4, "team": 32, "vectors": 2, "rows": 2}})
    assert chosen() == OTHER


@pytest.mark.parametrize(
    "config",
    [
        {"variant": "retired"},
        {"variant": "on-chip", "share": {"team": 2, "vectors": 1}},
        {"variant": "on-chip", "share": 7},
    ],
)
def test_a_config_that_no_longer_plans_gives_way_to_the_default(config):
    slot().write(config)
    assert tuned(PROBLEM, TARGET, None, None, GPU) is None


@pytest.mark.parametrize(
    ("old", "new"), [(b'"rows": 2', b'"rows": 4'), (b'"schema": 1', b'"schema": 2'), (b"}", b""), (b"{", b"\xff")]
)
def test_a_damaged_entry_is_ignored(old, new):
    slot().write(asdict(OTHER))
    slot().path.write_bytes(slot().path.read_bytes().replace(old, new))
    assert chosen() == DEFAULT


def test_a_reader_never_sees_half_an_entry():
    place, configs = slot(), [asdict(DEFAULT), asdict(OTHER)]
    with ThreadPoolExecutor(4) as pool:
        seen = list(pool.map(lambda config: place.write(config) or place.read(), configs * 50))
    assert all(config in configs for config in seen)
    assert list(place.path.parent.iterdir()) == [place.path]


class Gpu:
    """In a Worker's place. `script` gives a candidate's microseconds, or what happens instead, by its rows.

    The default counts as 1.
    """

    def __init__(self, script):
        self.script, self.calls = script, []

    def call(self, method, problem, target, config, effort):
        rows = 1 if config == DEFAULT else config.share.rows
        outcome = self.script(rows, effort is THOROUGH)
        if isinstance(outcome, BaseException):
            raise outcome
        self.calls.append((rows, effort is THOROUGH))
        if outcome == "wrong":
            return Measurement(Verdict("full", [Finding("mismatch", "1 element is wrong")]))
        return Measurement(Verdict("full", []), Timing([outcome], "settled"))


@pytest.fixture
def search(monkeypatch):
    """Among candidates that differ in their rows. That of 7 spills, and one more is too narrow to plan."""
    configs = [replace(OTHER, share=replace(OTHER.share, rows=rows)) for rows in (2, 2, 3, 4, 5, 6, 7)]
    configs.append(replace(OTHER, share=replace(OTHER.share, team=2)))
    monkeypatch.setattr(OPS["softmax"], "candidates", lambda *_: configs)
    monkeypatch.setattr(candidates, "usage_fields", lambda job: {"spill_bytes": 8 * (job.config.share.rows == 7)})
    return lambda gpu, again=False: tune.Tuner(gpu, GPU, again).search(CASE, TARGET, no_progress)


def test_the_winner_is_verified_and_wins_the_second_timing(search):
    first = {1: 100, 2: 60, 3: 80, 4: 85, 5: "wrong", 6: DeviceError("a fault")}
    gpu = Gpu(lambda rows, final: 95 if (rows, final) == (2, True) else first[rows])
    result = search(gpu)
    assert chosen().share.rows == 3 and result.winner == result.candidates[0].label
    assert [rows for rows, final in gpu.calls if final] == [1, 2, 3, 4]
    dropped = [(each.dropped.kind, each.failed) for each in result.candidates if each.dropped]
    assert dropped == [("failed", True), ("failed", True), ("does not fit", False), ("spills", False)]


def test_after_the_default_the_best_estimates_are_timed_first(search, monkeypatch):
    monkeypatch.delenv(estimates.SWITCH)
    monkeypatch.setattr(estimates, "estimate_job", lambda job, gpu: made_up_estimate(100 - job.config.share.rows))
    gpu = Gpu(lambda rows, final: 50 + rows)
    result = search(gpu)
    assert [rows for rows, final in gpu.calls if not final] == [1, 6, 5, 4, 3, 2]
    assert (result.winner, result.candidates[1].time_us, result.candidates[1].estimate_us) == ("default", 52, 98)


def test_a_search_with_fields_that_are_set_stores_nothing(search):
    case = replace(CASE, set={"index_bits": "64"})
    result = tune.Tuner(Gpu(lambda rows, final: 100 - rows), GPU).search(case, TARGET, no_progress)
    assert result.winner is None and result.candidates[0].time_us and not slot().path.exists()


def test_the_default_stays_unless_it_is_clearly_beaten(search):
    assert search(Gpu(lambda rows, final: 100 if rows == 1 else 99.5)).winner == "default"
    narrower = replace(PROBLEM, cols=160)
    assert tuned(narrower, TARGET, None, None, GPU).config == Job.of(narrower, TARGET).config != DEFAULT


def test_nothing_is_stored_when_every_candidate_is_wrong(search):
    assert search(Gpu(lambda rows, final: "wrong")).winner is None
    assert not slot().path.exists()


def test_an_interrupted_search_goes_on_and_a_finished_one_is_not_repeated(search):
    with pytest.raises(KeyboardInterrupt):
        search(Gpu(lambda rows, final: KeyboardInterrupt() if rows == 5 else 100 - 5 * rows))
    gpu = Gpu(lambda rows, final: 100 - 5 * rows)
    search(gpu)
    assert [rows for rows, final in gpu.calls if not final] == [5, 6]
    assert search(None).skipped == "its class of shapes is tuned already"
    assert chosen().share.rows == 6
    search(Gpu(lambda rows, final: 50 if rows == 2 else 100), again=True)
    assert chosen().share.rows == 2
    slot().path.write_text("damaged")
    assert search(gpu).winner is not None
