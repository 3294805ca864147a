"""What only a real GPU can show, with PyTorch, CuPy or JAX built for it, and with transformers.

`scripts/gpu-check` runs each library's tests in a process of its own. It picks them by the library's name.
"""

import os

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpukit
from gpukit.backends.cuda import Cuda
from tests.library.cases import CASES, attention_of, numbers
from tests.library.models import check_agreement, check_generation, model_pair, padded_batch
from tests.library.tensors import results_and_gradients

READING_CASES = ("moves", "attention", "conv2d")  # the others write to a given array, which JAX does not allow


@pytest.fixture
def torch(torch):
    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU here")
    return torch


@pytest.fixture
def cupy():
    cupy = pytest.importorskip("cupy")
    if not cupy.cuda.is_available():
        pytest.skip("CuPy has no GPU here")
    return cupy


@pytest.fixture
def jax():
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or it takes three quarters of the GPU's memory
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("JAX has no GPU here")
    return jax


def downloaded(result):
    """A call on JAX's arrays returns pycuda's, which can only be read with their context current."""
    with Cuda().current():
        return result.get()


@pytest.mark.parametrize("case", CASES)
def test_each_function_on_a_torch_stream(torch, case):
    with torch.cuda.stream(torch.cuda.Stream()):
        CASES[case](lambda array: torch.from_numpy(array.copy()).cuda(), lambda tensor: tensor.cpu().numpy())


@pytest.mark.parametrize("queries", [1, 512])
def test_a_warm_call_is_captured_in_a_torch_graph(torch, queries):
    q, k, v = (torch.randn(2, 4, seq, 128, dtype=torch.float16, device="cuda") for seq in (queries, 4096, 4096))
    lengths = torch.tensor([600, 4096], device="cuda")
    graph = torch.cuda.CUDAGraph()
    gpukit.attention(q, k, v, causal=True, kv_len=lengths)
    with torch.cuda.graph(graph):
        o = gpukit.attention(q, k, v, causal=True, kv_len=lengths)
    q.normal_()
    lengths -= 50
    graph.replay()
    assert torch.equal(o, gpukit.attention(q, k, v, causal=True, kv_len=lengths))


def layer(x, weight, bias, sinks):
    """It has each op that has a gradient."""
    q, k, v = gpukit.permute(gpukit.matmul(x, weight).unflatten(-1, (3, 2, 64)), (2, 0, 3, 1, 4))
    return gpukit.softmax(gpukit.transpose(gpukit.attention(q, k, v, bias=bias, sinks=sinks, causal=True)))


def check_layer(torch, replayed, device="cuda"):
    """`replayed(inputs)` gives a function like `layer`. Each call has new values, which a stale replay would miss."""
    shapes = (2, 96, 32), (32, 384), (96, 96), (2,)
    batches = [[torch.randn(shape, device=device).div(2).half().requires_grad_() for shape in shapes] for _ in range(5)]
    function = replayed(tuple(batches.pop()))
    for inputs in batches:
        got, wanted = (results_and_gradients(torch, each, inputs) for each in (function, layer))
        for one, other in zip(got, wanted, strict=True):  # sums by atomics may differ in their last bits
            torch.testing.assert_close(one, other, rtol=0, atol=4e-3 * other.abs().max().item())


def test_both_passes_are_captured_in_torch_graphs(torch):
    check_layer(torch, lambda inputs: torch.cuda.make_graphed_callables(layer, inputs))


def test_torch_compile_captures_both_passes_in_its_own_graphs(torch):
    from torch._dynamo.utils import counters

    check_layer(torch, lambda _: torch.compile(layer, fullgraph=True, mode="reduce-overhead"))
    assert not counters["inductor"]["cudagraph_skips"]


def test_a_torch_graph_follows_its_page_table(torch):
    q = torch.randn(2, 4, 1, 128, dtype=torch.float16, device="cuda")
    k, v = torch.randn(2, 128, 2, 16, 128, dtype=torch.float16, device="cuda")
    pages = {"page_table": torch.randperm(128).view(2, 64).cuda(), "kv_len": torch.tensor([70, 1000], device="cuda")}
    graph = torch.cuda.CUDAGraph()
    gpukit.attention(q, k, v, **pages)
    with torch.cuda.graph(graph):
        o = gpukit.attention(q, k, v, **pages)
    for tensor in pages.values():
        tensor.copy_(tensor.flip(0))
    graph.replay()
    assert torch.equal(o, gpukit.attention(q, k, v, **pages))


@pytest.mark.parametrize("family", ["gemma2", "t5"])
def test_a_transformers_model_on_the_gpu(torch, transformers, family):
    ours, eager = (model.cuda() for model in model_pair(torch, transformers, family))
    inputs = {name: tensor.cuda() for name, tensor in padded_batch(torch, family != "t5").items()}
    check_generation(torch, ours, eager, inputs)
    with torch.autocast("cuda", torch.float16):
        check_agreement(torch, ours, eager, inputs, tolerance=5e-2)


@pytest.mark.parametrize("case", CASES)
def test_each_function_on_a_cupy_stream(cupy, case):
    with cupy.cuda.Stream(non_blocking=True):
        CASES[case](cupy.asarray, cupy.asnumpy)


def test_a_warm_call_is_captured_in_a_cupy_graph(cupy):
    """As docs/library.md says to do it. Decoding has scratch as well as an output."""
    q = numbers(2, 4, 1, 64, dtype="f2")
    k = numbers(2, 4, 4096, 64, dtype="f2")
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        queries = cupy.asarray(q)
        keys = cupy.asarray(k)
        with cupy.cuda.using_allocator(pool.malloc):
            gpukit.attention(queries, keys, keys)
            stream.begin_capture()
            o = gpukit.attention(queries, keys, keys)
            graph = stream.end_capture()
        queries.set(-q)
        graph.launch(stream)
        assert_allclose(cupy.asnumpy(o), attention_of(-q, k, k, 4096), atol=4e-3)


@pytest.mark.parametrize("case", READING_CASES)
def test_each_function_reads_jax_arrays(jax, case):
    CASES[case](jax.device_put, downloaded)


def test_a_jax_array_of_bf16(jax):
    """It has no CUDA array interface, so it comes through DLPack."""
    x = numbers(33, 65).astype(ml_dtypes.bfloat16)
    assert_array_equal(downloaded(gpukit.transpose(jax.device_put(x))).view(np.uint16), x.T.view(np.uint16))


def test_a_jax_array_is_not_written(jax):
    x = numbers(4, 4)
    with pytest.raises(gpukit.InputError, match="out is read-only"):
        gpukit.softmax(jax.device_put(x), out=jax.device_put(-x))


def test_a_call_waits_for_a_jax_array_that_is_being_computed(jax):
    count_up = jax.jit(lambda x: jax.lax.fori_loop(0, 200, lambda _, y: y[::-1] + 1, x))
    for start in (0, 1000):  # only the second call is quick enough to overtake JAX, since the first compiles
        x = count_up(jax.device_put(np.full((4096, 4096), start, np.float32)))
        assert (downloaded(gpukit.transpose(x)) == start + 200).all()
