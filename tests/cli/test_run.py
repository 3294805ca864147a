import pickle
import sys
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from gpukit.ops import OPS
from tests.cli.calling import call, fine, refusal, widest, without_ptxas

BF16 = ml_dtypes.bfloat16
FP8S = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}
EVERY_BYTE = np.arange(256, dtype="u1").reshape(8, 32)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def normal(*shape, dtype="f4"):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def saved(**arrays):
    for name, array in arrays.items():
        np.save(name, array)
    return " ".join(f"--in {name}={name}.npy" for name in arrays)


def result(command, **arrays):
    with without_ptxas():
        assert fine(f"run {command} {saved(**arrays)} --out out.npy --backend sim --json").json["verified"]
    return np.load("out.npy")


def same(got, wanted):
    return (got.dtype, got.shape, got.tobytes()) == (wanted.dtype, wanted.shape, wanted.tobytes())


def softmax(scores, visible=True):
    weights = np.exp(scores.astype("f8")) * visible
    return weights / weights.sum(axis=-1, keepdims=True)


@pytest.mark.parametrize("op", OPS)
def test_every_op_runs_with_no_options(op):
    with without_ptxas():
        report = fine(f"run {op} --backend sim --json").json
    wanted = {"schema": 1, "op": op, "backend": "sim", "arch": "sm_80", "verified": True, "coverage": "full"}
    wanted |= {"weak": False, "checksummed": False, "probed": False}
    wanted |= {"time_us": None, "findings": [], "registers": None, "spill_bytes": None, "ptxas_warnings": None}
    assert report.keys() - wanted.keys() == {"variant", "dtype", "options", "set", "slow_path", "model"}
    assert {key: report[key] for key in wanted} == wanted
    assert report["variant"] in OPS[op].variants and report["variant"] != "naive"


def test_the_table_shows_registers_and_never_a_simulated_time(ptxas):
    command = (
        "run attention --backend sim --batch 2 --kv-heads 1 --seq 9 --seq-kv 12 --head-dim 8 --causal --kv-len 3,9"
    )
    answer = fine(command)
    assert [line.split()[0] for line in answer.out.splitlines() if line[0] != " "] == [
        *("op", "variant", "ptxas", "ran", "result", "estimate")
    ]
    assert f"{fine(f'{command} --json').json['registers']} registers" in answer.out
    assert widest(answer.out) <= 80 and answer.err == ""


def test_no_verify_says_so():
    report = fine("run ger --no-verify --json").json
    assert (report["verified"], report["coverage"]) == (None, "none")
    assert "not verified" in fine("run ger --no-verify").out


def test_the_seed_settles_made_up_inputs():
    first, again, other = (result(f"transpose --rows 4 --cols 4 --seed {seed}") for seed in (1, 1, 2))
    assert same(first, again) and not same(first, other)


@pytest.mark.parametrize(
    "x",
    [
        normal(5, 12),
        np.asfortranarray(normal(5, 12)),
        normal(5, 12, dtype=">f8"),
        normal(2, 3, 5, 4, dtype="f2"),
        normal(5, 12) > 0,
        np.arange(60, dtype=">i2").reshape(5, 12),
        normal(0, 5),
    ],
    ids=["plain", "fortran", "big-endian", "rank-4", "bool", "integer", "empty"],
)
@pytest.mark.parametrize("op", ["transpose", "batched-transpose", "permute"])
def test_data_movement_from_a_file(op, x):
    wanted = x.swapaxes(*((0, 1) if op == "permute" else (-1, -2)))
    assert same(result(op, x=x), wanted.astype(x.dtype.newbyteorder("=")))


def test_permute_takes_its_shape_from_the_file():
    x = normal(2, 3, 4, 5)
    assert same(result("permute --axes 3,0,-2,1", x=x), x.transpose(3, 0, 2, 1))


@pytest.mark.parametrize("form", ["u2", "i2", "V2"])
def test_bf16_that_came_as_bits_is_saved_as_bits(form):
    x = normal(3, 8, dtype=BF16)
    assert same(result("transpose --dtype bf16", x=x.view(form)), x.T.view(form))
    weights = result("softmax --dtype bf16", x=x.view(form))
    assert weights.dtype == form and np.allclose(weights.view(BF16).astype("f8"), softmax(x), rtol=2**-7)


@pytest.mark.parametrize("dtype", FP8S)
def test_fp8_that_came_as_bits_is_saved_as_bits_that_numpy_loads(dtype):
    for form, stored in (("u1", "u1"), ("V1", "V1"), (FP8S[dtype], "V1")):
        assert same(result(f"transpose --dtype {dtype}", x=EVERY_BYTE.view(form)), EVERY_BYTE.T.view(stored))


def test_a_file_of_e5m2_names_its_own_type():
    x = normal(3, 8, dtype=FP8S["e5m2"])
    assert same(result("transpose", x=x), x.T.view("V1"))
    assert same(result("transpose --dtype f32", x=x), x.T.astype("f4"))


@pytest.mark.parametrize(
    ("dtype", "value", "outcome"),
    [
        ("e4m3", 464, None),
        ("e4m3", np.nan, None),
        ("e4m3", 465, "NaN"),
        ("e4m3", -np.inf, "NaN"),
        ("e5m2", -np.inf, None),
        ("e5m2", 61440, "infinite"),
    ],
)
def test_the_notice_says_what_an_overflow_of_fp8_became(dtype, value, outcome):
    with without_ptxas():
        notice = fine(f"run transpose --dtype {dtype} --backend sim {saved(x=np.float32([[1, value]]))}").err.strip()
    assert notice == (f"x.npy holds values too large for {dtype}, which became {outcome}." if outcome else "")


@pytest.mark.parametrize(
    ("dtype", "via", "stored"),
    [("f16", "f2", "f2"), ("bf16", BF16, "f4"), ("f32", "f4", "f4"), *((*each, "f4") for each in FP8S.items())],
)
def test_dtype_converts_float_files(dtype, via, stored):
    x = normal(3, 8, dtype="f8")
    assert same(result(f"transpose --dtype {dtype}", x=x), x.T.astype(via).astype(stored))


def test_notices_say_what_was_made_up_and_what_overflowed():
    lines = fine(f"run ger --dtype f16 --json {saved(a=np.full((2, 2), 1e6))}").err.splitlines()
    assert len(lines) == 2 and "x or y" in lines[0] and "a.npy holds values too large for f16" in lines[1]
    assert fine(f"run transpose --dtype f16 {saved(x=np.full((2, 2), -np.inf))}").err == ""


@pytest.mark.parametrize("mask_type", [bool, "i8"])
def test_softmax_of_rank_3_with_a_mask_that_broadcasts(mask_type):
    x, mask = normal(2, 3, 10), (np.arange(20).reshape(2, 1, 10) % 3).astype(mask_type)
    assert np.allclose(result("softmax --scale 0.5 --mask random", x=x, mask=mask), softmax(x / 2, mask != 0))


def test_softmax_causal_with_another_output_type():
    x = normal(2, 3, 5, dtype="f2")
    weights = result("softmax --causal --out-dtype f32", x=x)
    assert weights.dtype == "f4" and np.allclose(weights, softmax(x, np.tri(3, 5, 2)))


@pytest.mark.parametrize("shape", [(0, 4), (4, 0)])
def test_softmax_of_nothing(shape):
    assert same(result("softmax", x=normal(*shape)), normal(*shape))


def test_attention_with_every_input_and_output():
    q, k, v = normal(2, 4, 5, 16, dtype="f2"), *normal(2, 2, 2, 9, 16, dtype="f2")
    mask, lengths = np.arange(9) % 4 != 1, np.array([9, 4])
    o = result("attention --return-lse --out lse=lse.npy", q=q, k=np.asfortranarray(k), v=v, mask=mask, kv_len=lengths)
    scores = q.astype("f8") @ k.repeat(2, axis=1).swapaxes(2, 3) / 4
    visible = mask & (np.arange(9) < lengths[:, None, None, None])
    assert o.dtype == "f2" and np.allclose(o, softmax(scores, visible) @ v.repeat(2, axis=1), atol=4e-3)
    assert np.allclose(np.load("lse.npy"), np.log((np.exp(scores) * visible).sum(axis=-1)), atol=1e-4)


def test_attention_over_no_keys_gives_zeros():
    q, nothing = normal(1, 1, 3, 8, dtype="f2"), normal(1, 1, 0, 8, dtype="f2")
    assert same(result("attention", q=q, k=nothing, v=nothing), np.zeros_like(q))


@pytest.mark.parametrize("order", "CF")
def test_ger_updates_a_leading_block_and_keeps_the_rest(order):
    a, x, y = np.arange(63, dtype="f4").reshape(7, 9).copy(order), np.arange(10, dtype="f4"), np.arange(19, dtype="f4")
    wanted = a.copy()
    wanted[:4, :6] -= 2 * np.outer(x[::2][:4], y[::3][:6])
    assert same(result("ger --m 4 --n 6 --incx 2 --incy 3 --alpha -2", a=a, x=x, y=y), wanted)


@pytest.mark.parametrize(("order", "strides"), [("row", (6, 1)), ("col", (1, 6))])
def test_ger_on_a_blas_buffer(order, strides):
    a, x, y = np.arange(30.0), np.arange(1.0, 4), np.arange(1.0, 5)
    wanted = a.copy()
    wanted[np.add.outer(np.arange(3) * strides[0], np.arange(4) * strides[1])] += np.outer(x, y)
    assert same(result(f"ger --lda 6 --order {order}", a=a, x=x, y=y), wanted)


def test_an_output_may_replace_its_input():
    x = normal(3, 4)
    np.save("x.npy", x)
    fine("run transpose --in x.npy --out x.npy")
    assert same(np.load("x.npy"), x.T)


@pytest.mark.parametrize("name", ["lr=0.1.npy", "x=1.npy"])
def test_a_file_whose_name_has_an_equals_sign(name):
    x = normal(3, 4)
    np.save(name, x)
    for given in (name, f"x={name}"):
        fine(f"run transpose --in {given} --out ./step=2.npy")
        assert same(np.load("step=2.npy"), x.T)
    assert f"as in --in NAME={name}" in refusal(f"run ger --in {name}")
    assert "write ./step=2.npy" in refusal("run transpose --out step=2.npy")


def test_c_with_no_beta_gets_a_notice():
    inputs = saved(a=normal(2, 3), b=normal(3, 4), c=normal(4))
    assert "c is not read" in fine(f"run matmul {inputs}").err
    assert [fine(f"run matmul {inputs} --beta {beta}").err for beta in (0, 1)] == ["", ""]


@pytest.fixture
def files():
    saved(x=normal(6, 10), whole=np.ones((6, 10), int), bits=normal(6, 10, dtype=BF16), ten=normal(10, dtype="f8"))
    saved(q=normal(1, 2, 4, 16, dtype="f2"), k=normal(1, 2, 4, 8, dtype="f2"), objects=np.array([{}]), out=np.ones(3))
    saved(bytes=normal(6, 10, dtype=FP8S["e4m3"]))
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-1])
    Path("pickle.npy").write_bytes(pickle.dumps(normal(2, 2)))
    return contents()


def contents():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("transpose --in absent.npy", "cannot read absent.npy"),
        ("transpose --in ~no-such-user/x.npy", "cannot read"),
        ("transpose --in cut.npy", "cut short"),
        ("transpose --in pickle.npy", "pickle"),
        ("transpose --in objects.npy", "pickled"),
        ("transpose --in bits.npy", "add --dtype bf16"),
        ("transpose --in bits.npy --dtype f16", "not as f16"),
        ("transpose --in bytes.npy", "raw 1-byte values; add --dtype e4m3 or --dtype e5m2"),
        ("softmax --in bytes.npy --dtype e4m3", "softmax takes f16, bf16, f32, f64, not e4m3"),
        ("softmax --out-dtype e5m2", "softmax gives f16, bf16, f32, f64, not e5m2"),
        ("transpose --in whole.npy --dtype f32", "holds i64"),
        ("transpose --in ten.npy", "2 to 64 axes"),
        ("transpose --in x.npy --rows 7", "rows is given as 7"),
        ("transpose --in y=x.npy", "input 'y'"),
        ("transpose --in x=", "names no file"),
        ("transpose --in x.npy --in x=x.npy", "x twice"),
        ("transpose --out z=z.npy", "output 'z'"),
        ("transpose --rows 1000000 --cols 1000000 --backend sim", "has room for"),
        ("transpose --backend metal", "unknown backend"),
        ("transpose --seed -1", "--seed"),
        ("ger --in x.npy", "which input"),
        ("ger --in a=x.npy --in x=ten.npy", "a has 6 rows"),
        ("ger --in a=x.npy --in y=ten.npy", "y is f64"),
        ("ger --in a=x.npy --m 7", "[6, 10]"),
        ("ger --in a=ten.npy --m 3 --n 4", "need 12"),
        ("softmax --in x.npy --in mask=x.npy", "a bias is no mask"),
        ("softmax --in mask=whole.npy", "does not broadcast"),
        ("softmax --in mask=bits.npy", "bits.npy holds raw"),
        ("attention --in q=q.npy --in k=k.npy", "k has shape"),
        ("attention --kv-len 999", "kv_len holds 999"),
        ("attention --out lse=lse.npy", "output 'lse'"),
        ("attention --return-lse --out lse=out.npy", "one file for two"),
        ("attention --return-lse --out lse=absent/lse.npy", "no folder"),
        ("attention --return-lse --out lse=.", "it is a folder"),
    ],
)
def test_bad_input_damages_no_file(files, arguments, cause):
    assert cause in refusal(f"run {arguments} --out out.npy --json")
    assert contents() == files


def test_a_wrong_result_is_status_1_and_is_not_saved(files, monkeypatch):
    plan = OPS["ger"].plan
    monkeypatch.setattr(OPS["ger"], "plan", lambda self, *rest: plan(replace(self, alpha=1.01), *rest))
    text, report = (call(f"run ger --in a=x.npy --out out.npy {flag}") for flag in ("", "--json"))
    assert (text.status, report.status, contents()) == (1, 1, files)
    assert "WRONG" in text.out and "no file was written" in text.err and widest(text.out) <= 80
    assert (report.json["verified"], [each["kind"] for each in report.json["findings"]]) == (False, ["mismatch"])


@pytest.mark.standin(sm=90)
def test_a_gpu_is_taken_and_timed(tmp_path):
    x = normal(8, 12)
    np.save(tmp_path / "x.npy", x)
    report = fine(f"run transpose --in {tmp_path}/x.npy --out {tmp_path}/y.npy --json").json
    assert (report["backend"], report["arch"], report["verified"]) == ("cuda", "sm_90", True)
    assert report["time_us"] > 0 and same(np.load(tmp_path / "y.npy"), x.T)


@pytest.mark.standin
def test_timing_does_not_repeat_an_update_in_the_saved_file(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros((2, 4), "f4"))
    for backend in ("sim", "cuda"):
        text = fine(f"run ger --in a={tmp_path}/a.npy --out {tmp_path}/{backend}.npy --backend {backend}").out
        assert ("Stand-in GPU" in text, "GB/s" in text) == (backend == "cuda",) * 2
    assert same(np.load(tmp_path / "cuda.npy"), np.load(tmp_path / "sim.npy"))


@pytest.mark.standin(memory=2**20)
def test_what_a_gpu_cannot_do():
    assert "Stand-in GPU has room for" in refusal("run transpose --rows 1024 --cols 1024")


@pytest.mark.standin
def test_a_gpu_without_pycuda_stops_with_the_fix():
    sys.modules["pycuda"] = None
    assert ".[cuda]" in refusal("run ger")


@pytest.mark.standin(devices=0)
def test_asking_for_an_absent_gpu():
    assert "--backend sim" in refusal("run ger --backend cuda")


def test_the_notice_tells_random_inputs_from_those_that_are_worked_out():
    files = saved(**dict.fromkeys("qkv", normal(1, 1, 4, 8, dtype="f2")))
    with without_ptxas():
        notices = fine(f"run attention-backward {files} --backend sim --json").err
    assert "No file gives do, so random" in notices and "No file gives o or lse, so NumPy" in notices
