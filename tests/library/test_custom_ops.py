"""The functions as PyTorch's custom ops: what its checker, its compiler and its tracers make of them."""

import warnings

import numpy as np
import pytest

import gpukit
from gpukit.backends.simulator import Simulator
from gpukit.ops import OPS
from tests.library.cases import CASES, REFUSALS
from tests.library.tensors import CALLS, arguments_of, recorded_ops

pytestmark = pytest.mark.filterwarnings("ignore::gpukit.SimulatorWarning", "ignore:.*torch.jit.:DeprecationWarning")


@pytest.fixture(autouse=True)
def nothing_compiled(torch):
    torch.compiler.reset()


def everything(arguments):
    return [call(*arguments[name]) for name, call in CALLS.items()]


def test_every_op_and_function_is_among_the_calls(torch):
    with recorded_ops() as calls:
        everything({name: arguments_of(name, device="meta") for name in CALLS})
    assert {op.name() for op, _, _ in calls} == {f"gpukit::{op.replace('-', '_')}" for op in (*OPS, "einsum")}


@pytest.mark.parametrize("name", CALLS)
def test_opcheck(torch, name):
    """It compares the schema and the fake with a real call, and the gradients with those of a graph of any size."""
    with recorded_ops() as calls:
        CALLS[name](*arguments_of(name, with_gradients=True))
    [(op, positional, keywords)] = calls
    assert set(torch.library.opcheck(op, positional, keywords).values()) == {"SUCCESS"}


def test_one_compiled_graph_serves_every_size(torch):
    compiled = torch.compile(everything, fullgraph=True, dynamic=True, backend="aot_eager")
    for size, stance in ((11, "default"), (13, "fail_on_recompile")):
        ours, theirs = ({name: arguments_of(name, size) for name in CALLS} for _ in range(2))
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(compiled(ours), everything(theirs), rtol=0, atol=0)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)  # ger writes one


def test_inductor(torch):
    """It checks each result's strides against the fake's, and reuses buffers by what the schemas say is written."""

    def step(x, weight, row):
        y = gpukit.matmul(gpukit.softmax(x, causal=True), weight, activation="relu")
        return gpukit.ger(2, row, row, gpukit.transpose(y))

    x, weight = torch.randn(2, 8, 8)
    compiled = torch.compile(step, fullgraph=True, options={"cpp.vec_isa_ok": False, "fx_graph_cache": False})
    assert torch.equal(compiled(x, weight, x[0]), step(x, weight, x[0]))


def test_options_and_arrays_in_any_spelling_are_compiled(torch):
    def spellings(x, q, out, used):
        return [
            gpukit.softmax(x, mask=np.arange(4) > 0, out_dtype=np.float64),
            gpukit.softmax(x, mask=[1, 0, 1, 1], out_dtype=float),
            gpukit.permute(x, range(2)[::-1], out=out),
            gpukit.matmul(x, x, c=x, beta=0.0, out_dtype="half"),
            gpukit.attention(q, q, q, kv_len=used, scale=q.shape[-1] ** -1),
        ]

    compiled = torch.compile(spellings, fullgraph=True, dynamic=True, backend="eager")
    x, q, out = torch.randn(4, 4), torch.randn(1, 1, 5, 8).half(), torch.zeros(4, 4)
    results = compiled(x, q, out, 3)
    assert results[2] is out
    torch.testing.assert_close(results, spellings(x, q, out.clone(), 3), rtol=0, atol=0)
    with torch.compiler.set_stance("fail_on_recompile"), pytest.raises(gpukit.InputError, match="kv_len holds 6"):
        compiled(x, q, out, 6)


@pytest.mark.parametrize("case", CASES)
def test_each_function_gives_the_same_through_the_dispatcher(torch, case):
    with recorded_ops() as calls:
        CASES[case](lambda array: torch.from_numpy(array.copy()), torch.Tensor.numpy)
    assert calls


def test_refusals_stay_one_line_through_the_dispatcher(torch):
    """There `out` gets a copy of the result, so it may overlap an input."""
    for cause, call in REFUSALS.items():
        if "overlaps" not in cause:
            with recorded_ops(), pytest.raises(gpukit.InputError, match=cause) as raised:
                call(lambda array: torch.from_numpy(array.copy()))
            assert "\n" not in str(raised.value)
    with pytest.raises(gpukit.InputError, match="scale must be a finite number"):
        gpukit.softmax(torch.ones(2, requires_grad=True), scale="large")


def test_a_call_that_no_tracer_follows_goes_round_the_dispatcher(torch):
    weight = torch.nn.Parameter(torch.ones(2, 2))
    with torch.autograd.profiler.profile() as profile:
        gpukit.transpose(weight.detach())
        with torch.no_grad():
            gpukit.permute(weight, (1, 0))
        gpukit.matmul(weight, weight).relu_().sum().backward()
        gpukit.softmax(weight.to("meta"))
    assert {event.name for event in profile.function_events if event.name.startswith("gpukit")} == {"gpukit::softmax"}


@pytest.mark.parametrize("name", ["softmax", "attention with scores changed", "matmul"])
def test_gradients_are_the_same_through_the_dispatcher(torch, name):
    def gradients():
        arguments = arguments_of(name, with_gradients=True)
        results = CALLS[name](*arguments)
        return torch.autograd.grad(results.square().sum(), [each for each in arguments if each.requires_grad])

    with recorded_ops():
        dispatched = gradients()
    torch.testing.assert_close(dispatched, gradients(), rtol=0, atol=0)


def test_tracers_record_the_call_and_not_its_result(torch):
    class Model(torch.nn.Module):
        def forward(self, x):
            return gpukit.transpose(x)

    x, y = torch.randn(2, 3, 4)
    assert torch.equal(torch.export.export(Model(), (x,)).module()(y), y.T)
    assert torch.equal(torch.jit.trace(Model(), x)(y), y.T)


def test_a_warning_from_inside_an_op_names_the_callers_line(torch, monkeypatch):
    monkeypatch.setattr("gpukit.library.host._has_warned", False)
    monkeypatch.setattr("gpukit.library.host.choose_backend", lambda name, options: Simulator(options))
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        gpukit.softmax(torch.ones(2, requires_grad=True))
    assert [(each.category, each.filename) for each in heard] == [(gpukit.SimulatorWarning, __file__)]
