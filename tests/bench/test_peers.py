"""Each peer's adapter gives what our reference means: PyTorch's on CPU tensors, and CuPy's with NumPy in its place."""

import importlib.util
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock, create_autospec

import numpy as np
import pytest

from gpukit.bench.peers import peers_of
from gpukit.bench.peers.libraries import CUPY, CupyLibrary, TorchLibrary, Trial
from gpukit.dtypes import dtype_named
from gpukit.errors import UnsupportedError
from gpukit.ops import OPS
from gpukit.verify.made_up import Operands
from gpukit.verify.verifier import Verifier
from tests.conftest import require

pytestmark = pytest.mark.filterwarnings("ignore")


class NumpyAsCupy(CupyLibrary):
    def load(self):
        return SimpleNamespace(**vars(np), asnumpy=np.asarray)


@pytest.fixture(scope="module")
def torch():
    """torch.compile traces the whole of the work, and then runs the graph as it is, since compiling takes minutes."""
    require(importlib.util.find_spec("torch"), "PyTorch is not installed")
    import torch

    with pytest.MonkeyPatch.context() as patch:
        compile = torch.compile
        patch.setattr(torch, "compile", lambda work, **options: compile(work, **{**options, "backend": "eager"}))
        yield torch


@pytest.fixture
def trial(request):
    def trial(op, name, **options):
        options = {key: dtype_named(value) if key.endswith("dtype") else value for key, value in options.items()}
        problem = OPS[op].create(options, {})
        peer = peers_of(op)[name]
        if peer.library is not CUPY:
            request.getfixturevalue("torch")
        library = NumpyAsCupy() if peer.library is CUPY else TorchLibrary("cpu")
        request.addfinalizer(library.release)
        return Trial(replace(peer, library=library), Verifier(problem, Operands.of(problem, {})))

    return trial


PROBLEMS = [
    ("transpose", {"rows": 5, "cols": 7, "dtype": "u16"}),
    ("batched-transpose", {"batch": 3, "rows": 5, "cols": 5, "dtype": "c64"}),
    ("permute", {"shape": (4, 4, 4)}),
    ("permute", {"shape": (3, 3, 1, 3), "axes": (1, -1, 2, 0), "dtype": "f16"}),
    ("ger", {"m": 5, "n": 7, "alpha": -0.3}),
    ("ger", {"m": 5, "n": 7, "incx": 2, "incy": 3, "lda": 9, "order": "col", "dtype": "f64"}),
    ("softmax", {"rows": 5, "cols": 9, "scale": 0.3}),
    ("softmax", {"rows": 5, "cols": 9, "causal": True, "mask": "random", "dtype": "f16", "out_dtype": "f32"}),
    ("softmax", {"rows": 9, "cols": 5, "causal": True, "out_dtype": "f16"}),
    ("softmax", {"rows": 5, "cols": 9, "causal": True, "causal_align": "top-left", "dtype": "f64"}),
    ("softmax", {"rows": 5, "cols": 9, "mask": "padding"}),
    ("matmul", {"m": 4, "n": 4, "k": 4, "trans_b": True}),
    ("matmul", {"m": 3, "n": 4, "k": 5, "alpha": 0.5}),
    ("matmul", {"m": 3, "n": 4, "k": 5, "batch": 2, "trans_a": True, "alpha": 2.0, "beta": -1.0}),
    ("matmul", {"m": 3, "n": 4, "k": 5, "alpha": 2.0, "bias": True}),
    ("matmul", {"m": 3, "n": 4, "k": 5, "batch": 2, "beta": -1.0, "bias": True}),
    ("conv2d", {"shape": (2, 5, 5, 4), "filter": (2, 3, 6), "padding": "same", "bias": True, "activation": "gelu"}),
    ("contract", {"spec": "ij,j->i", "accumulate": True, "dtype": "f64"}),
    ("conv2d", {"shape": (2, 7, 8, 4), "filter": (3, 2, 6), "stride": (2, 1), "padding": (1,), "groups": 2}),
]


@pytest.mark.parametrize(
    ("op", "name", "options"), [(op, name, o) for op, o in PROBLEMS for name in peers_of(op) if name != "triton"]
)
def test_a_peer_passes_our_check_before_and_after_more_runs(trial, op, name, options):
    ready = trial(op, name, **options)
    assert ready.verdict().findings == []
    ready.enqueue()
    assert ready.verdict().verified


@pytest.mark.parametrize("options", [{"dtype": "i8"}, {"dtype": "e4m3", "scale_a": "tensor", "scale_b": "tensor"}])
def test_8_bit_products_mean_what_they_do_in_pytorch(trial, options):
    assert trial("matmul", "cublas", m=32, n=16, k=48, trans_b=True, **options).verdict().findings == []
    with pytest.raises(UnsupportedError):
        trial("matmul", "cublas", alpha=2.0, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"semiring": "max-plus", "return_indices": True},
        {"semiring": "min-plus", "dtype": "f16", "spec": "ki,kj->ij"},
        {"semiring": "max-min", "return_indices": True},
    ],
    ids=str,
)
def test_torch_compile_has_the_min_and_max_semirings_and_their_indices(trial, options):
    assert trial("contract", "compile", sizes="i=19,j=17,k=9", **options).verdict().findings == []


@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu-tanh", "silu"])
def test_an_activation_means_what_it_does_in_pytorch(trial, activation):
    options = {"m": 16, "n": 16, "k": 8, "bias": True, "activation": activation}
    assert trial("matmul", "cublas", **options).verdict().findings == []
    with pytest.raises(UnsupportedError, match="no activations"):
        trial("matmul", "cupy", **options)


@pytest.mark.parametrize("name", ["math", "flash", "flex"])
@pytest.mark.parametrize(
    "options",
    [
        {"scale": 0.5, "dtype": "bf16", "kv_heads": 2},
        {"causal": True, "seq_kv": 6},
        {"causal": True},
        {"causal": True, "seq": 12},
        {"causal": True, "seq": 1},
        {"causal": True, "causal_align": "top-left", "kv_len": (7,)},
        {"causal": True, "window": 3, "kv_len": (9, 4), "kv_heads": 1},
        {"causal": True, "kv_len": (7,), "mask": "random"},
        {"mask": "padding"},
        {"kv_len": (0, 5)},
        {"window": 2, "bias": True},
        {"alibi": True, "page_size": 2, "kv_len": (9, 4), "dtype": "f32"},
    ],
    ids=str,
)
def test_attention_hides_the_same_keys(trial, name, options):
    sizes = {"batch": 2, "heads": 4, "seq": 6, "seq_kv": 9, "head_dim": 16}
    assert trial("attention", name, **sizes | options).verdict().findings == []


PACKED = {"cu_seqlens_q": (0, 3, 3, 9), "cu_seqlens_kv": (0, 5, 6, 14), "heads": 4, "kv_heads": 2, "head_dim": 16}


@pytest.mark.parametrize(
    ("options", "lacking"),
    [
        ({"seq": 6, "softcap": 0.5, "bias": True, "v_head_dim": 16}, "cap"),
        ({"seq": 6, "sinks": True, "causal": True}, "sinks"),
        (PACKED | {"alibi": True, "window": 3, "kv_len": (4, 1, 8)}, "packed"),
        (PACKED | {"causal": True, "causal_align": "top-left"}, "packed"),
    ],
    ids=str,
)
def test_what_only_flex_attention_can_do(trial, options, lacking):
    assert trial("attention", "flex", dtype="f32", **options).verdict().findings == []
    with pytest.raises(UnsupportedError, match=f"has no {lacking}"):
        trial("attention", "flash", **options)


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": 2}, {"causal": True, "window": 2}], ids=str)
def test_packed_sequences_reach_varlen_attn(trial, torch, monkeypatch, options):
    """It has no kernel for a CPU. This stand-in follows its documentation, and must take the same arguments."""
    from torch.nn.attention import varlen

    def attend(q, k, v, cu_q, cu_k, max_q, max_k, scale, window_size, enable_gqa):
        assert (max_q, max_k) == (6, 8)
        left, right = (max_k if reach < 0 else reach for reach in window_size)
        pieces = []
        for entry in range(len(cu_q) - 1):
            own = [x[cu[entry] : cu[entry + 1]].transpose(0, 1).float() for x, cu in ((q, cu_q), (k, cu_k), (v, cu_k))]
            seq, keys = own[0].shape[1], own[1].shape[1]
            mask = torch.ones(seq, keys).tril(keys - seq + right).triu(keys - seq - left).bool()
            o = torch.nn.functional.scaled_dot_product_attention(*own, mask, scale=scale, enable_gqa=enable_gqa)
            pieces.append(o.transpose(0, 1))
        return torch.cat(pieces).to(q.dtype)

    monkeypatch.setattr(varlen, "varlen_attn", create_autospec(varlen.varlen_attn, side_effect=attend))
    assert trial("attention", "varlen", **PACKED | options).verdict().findings == []
    with pytest.raises(UnsupportedError, match="has no sinks"):
        trial("attention", "varlen", **PACKED, sinks=True)


@pytest.mark.parametrize("options", [{"causal": True, "kv_heads": 2}, {"mask": "padding", "scale": 0.5}], ids=str)
def test_a_backward_peer_works_from_the_given_o_and_lse(trial, options, monkeypatch):
    """A large problem's are only estimates, as these are."""
    monkeypatch.setattr("gpukit.ops.attention_backward.made_up._EXACT_SCORES", 1)
    ready = trial("attention-backward", "flash", dtype="f32", batch=2, heads=4, seq=150, head_dim=16, **options)
    ready.enqueue()
    assert ready.verdict().findings == []


def test_the_packed_backward_peer_works_from_the_given_o_and_lse(trial, torch, monkeypatch):
    """The stand-in saves what varlen_attn does. Its own o and lse are zeros, so only the given ones can pass."""
    from torch.nn.attention import varlen

    class Attend(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q, k, v):
            o = torch.zeros_like(q)
            ctx.save_for_backward(q, k, v, o, torch.zeros(q.shape[1], q.shape[0]))
            return o

        @staticmethod
        def backward(ctx, do):
            *operands, lse = ctx.saved_tensors
            q, k, v, o, do = (each.transpose(0, 1).float() for each in (*operands, do))
            p = torch.exp(q @ k.mT - lse[..., None])
            ds = p * (do @ v.mT - (do * o).sum(-1, keepdim=True))
            return tuple(each.transpose(0, 1).half() for each in (ds @ k, ds.mT @ q, p.mT @ do))

    monkeypatch.setattr(varlen, "varlen_attn", lambda q, k, v, *_, **__: Attend.apply(q, k, v))
    offsets = {"cu_seqlens_q": (0, 5), "cu_seqlens_kv": (0, 7)}
    assert trial("attention-backward", "varlen", **offsets, head_dim=16, scale=1.0).verdict().findings == []


def test_only_flex_attention_gives_the_log_sum_exp(trial):
    options = {"seq": 6, "seq_kv": 4, "causal": True, "return_lse": True}
    assert trial("attention", "flex", **options).verdict().findings == []
    with pytest.raises(UnsupportedError, match="no log-sum-exp"):
        trial("attention", "flash", **options)


def test_a_back_end_with_no_kernel_declines(trial):
    with pytest.raises(UnsupportedError, match="has no kernel for the case"):
        trial("attention", "cudnn", seq=6, seq_kv=4).verdict()  # there is none for a CPU


def test_a_back_end_declines_for_lack_of_memory_and_fails_for_anything_else(trial, torch, monkeypatch):
    ready = trial("attention", "math", seq=6, seq_kv=4)
    attend = Mock(side_effect=[torch.cuda.OutOfMemoryError("CUDA out of memory"), RuntimeError("CUDA error")])
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attend)
    with pytest.raises(UnsupportedError, match="needs more memory"):
        ready.enqueue()
    with pytest.raises(RuntimeError, match="CUDA error"):
        ready.enqueue()


@pytest.mark.parametrize("options", [{"semiring": "min-plus"}, {"out_dtype": "f64"}, {"spec": "y[i] = a[i,k] * b[k]"}])
def test_einsum_declines_what_it_would_get_wrong(trial, options):
    with pytest.raises(UnsupportedError):
        trial("contract", "cupy", **options)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"semiring": "log"}, "only the min and max semirings"),
        ({"return_indices": True}, "no indices"),
        ({"accumulate": True}, "only the plain product"),
        ({"spec": "ik,k"}, "only the plain product"),
        ({"spec": "ik,kj->ji"}, "rows from a"),
        ({"b_dtype": "f16"}, "throughout"),
    ],
)
def test_triton_declines_what_its_kernel_cannot_do(trial, options, reason):
    """The kernel itself is checked by scripts/check-tropical-peer.py."""
    with pytest.raises(UnsupportedError, match=reason):
        trial("contract", "triton", **{"semiring": "min-plus"} | options)


def test_a_peer_that_rounds_more_than_we_allow_misses_the_check(trial):
    verdict = trial("softmax", "torch", dtype="bf16", scale=0.7).verdict()
    assert [finding.kind for finding in verdict.findings] == ["mismatch"]


def test_a_peer_that_stops_writing_is_not_saved_by_its_earlier_result(trial):
    ready = trial("transpose", "cupy")
    assert ready.verdict().verified
    ready.work = lambda: {"y": ready.tensors["y"]}
    assert ready.verdict().verified is False


@pytest.mark.parametrize("dtype", ["e4m3", "e5m2"])
def test_fp8_is_compared_with_pytorch_and_not_with_cupy(trial, dtype):
    assert trial("transpose", "torch", rows=5, cols=7, dtype=dtype).verdict().verified
    with pytest.raises(UnsupportedError, match=f"CuPy is not compared on {dtype}"):
        trial("transpose", "cupy", dtype=dtype)
