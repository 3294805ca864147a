"""`gpukit.torch.scaled_dot_product_attention`, beside PyTorch's own."""

import importlib
import inspect

import pytest

import gpukit
from tests.library.tensors import check_gradients, leaves, recorded_ops

pytestmark = pytest.mark.filterwarnings("ignore::gpukit.SimulatorWarning", "ignore:.*torch.jit.:DeprecationWarning")


@pytest.fixture
def ours(torch):
    return importlib.import_module("gpukit.torch").scaled_dot_product_attention


@pytest.fixture
def theirs(torch):
    return torch.nn.functional.scaled_dot_product_attention


def test_the_signature_is_pytorchs(torch, ours):
    schema = torch.ops.aten.scaled_dot_product_attention.default._schema.arguments
    wanted = [(each.name, each.default_value if each.has_default_value() else inspect._empty) for each in schema]
    assert [(each.name, each.default) for each in inspect.signature(ours).parameters.values()] == wanted


# The leading axes of q, k and v, the shape of a float mask, and the options. There are 3 queries and 5 keys.
CALLS = {
    "causal is top-left": ((2, 2), (2, 2), (2, 2), None, {"is_causal": True, "scale": -0.5}),
    "a mask for each query": ((2, 2), (2, 2), (2, 2), (3, 5), {}),
    "no leading axes": ((), (), (), (3, 5), {}),
    "one leading axis": ((2,), (2,), (2,), (2, 1, 5), {}),
    "ranks differ": ((2,), (), (3, 1), None, {}),
    "the query broadcasts": ((1, 1), (2, 3), (2, 3), (2, 1, 3, 5), {}),
    "the key broadcasts": ((2, 3), (1, 1), (2, 3), None, {}),
    "three leading axes": ((2, 3, 2), (2, 1, 1), (1, 3, 1), (3, 1, 3, 5), {}),
    "three, and a shared mask": ((2, 3, 2), (2, 3, 2), (2, 3, 2), (2, 1, 5), {}),
    "grouped heads": ((2, 4), (2, 2), (2, 2), (4, 3, 5), {"enable_gqa": True}),
    "groups of two sizes": ((6,), (2,), (3,), None, {"enable_gqa": True}),
    "grouped heads that broadcast": ((2, 4), (1, 2), (2, 1), None, {"enable_gqa": True, "is_causal": True}),
    "an empty batch": ((0, 2), (1, 2), (1, 2), None, {}),
}


@pytest.mark.parametrize("name", CALLS)
def test_results_and_gradients(torch, ours, theirs, name):
    q, k, v, mask, options = CALLS[name]
    inputs = leaves(torch, (*q, 3, 8), (*k, 5, 8), (*v, 5, 16), *[mask] * bool(mask), dtype="float16")
    check_gradients(torch, lambda *own: ours(*own, **options), lambda *own: theirs(*own, **options), inputs, 4e-3)


def test_masks(torch, ours, theirs):
    from torch.nn.attention.bias import causal_lower_right, causal_upper_left

    q, k, v = (each.detach() for each in leaves(torch, (1, 2, 3, 8), (1, 2, 5, 8), (1, 2, 5, 8), dtype="float16"))
    visible = torch.tensor([[1, 0, 1, 1, 1], [0, 0, 0, 0, 0], [0, 1, 0, 1, 0]]).bool()
    additive = [torch.zeros(3, 5).where(visible, hidden) for hidden in (-torch.inf, torch.finfo(torch.float32).min)]
    for mask in (visible, *additive, causal_lower_right(3, 5), causal_upper_left(3, 5)):
        wanted = theirs(q.float(), k.float(), v.float(), mask)
        torch.testing.assert_close(ours(q, k, v, mask).float(), wanted, rtol=0, atol=4e-3)
    assert torch.equal(ours(q, k, v, visible, is_causal=True), ours(q, k, v, visible.tril()))
    assert torch.equal(ours(q, k[:, :, :0], v[:, :, :0]), torch.zeros_like(q))


def test_a_shared_key_head_is_not_copied(torch, ours):
    q, k = torch.empty(2, 3, 4, 5, 8, device="meta"), torch.empty(2, 3, 1, 7, 8, device="meta")
    with recorded_ops() as calls:
        ours(q, k, k, torch.empty(5, 7, device="meta"))
    [(_, inputs, _)] = calls
    shapes = [each.shape for each in inputs if each is not None]
    assert shapes == [(6, 4, 5, 8), (6, 1, 7, 8), (6, 1, 7, 8), (1, 1, 5, 7)]


def test_jagged_tensors_are_a_packed_batch(torch, ours, theirs):
    ends = {"q": [0, 2, 5], "kv": [0, 4, 7]}
    offsets = {name: torch.tensor(own) for name, own in ends.items()}

    def jagged(q, k, v):
        nested = torch.nested.nested_tensor_from_jagged
        operands = [nested(rows, offsets[name]).transpose(1, 2) for rows, name in ((q, "q"), (k, "kv"), (v, "kv"))]
        o = ours(*operands, is_causal=True)
        return (o + operands[0]).transpose(1, 2).values() - q  # only tensors with the same offsets can be added

    def one_by_one(q, k, v):
        parts = zip(q.split([2, 3]), k.split([4, 3]), v.split([4, 3]), strict=True)
        return torch.cat([theirs(*(x.transpose(0, 1) for x in own), is_causal=True).transpose(0, 1) for own in parts])

    check_gradients(torch, jagged, one_by_one, leaves(torch, (5, 2, 8), (7, 2, 8), (7, 2, 8), dtype="float16"), 4e-3)


def test_autocast(torch, ours, theirs):
    x = torch.randn(1, 1, 3, 8)
    with torch.autocast("cpu", torch.float16):
        torch.testing.assert_close(ours(x, x.bfloat16(), x), theirs(x, x.bfloat16(), x), rtol=0, atol=4e-3)
        assert ours(*[x.double().to("meta")] * 3).dtype is torch.float64


def test_it_compiles_for_any_size(torch, ours):
    def both(q, k, mask):
        with torch.autocast("cpu", torch.float16):
            return ours(q, k, k, mask, enable_gqa=True), ours(q[0], k[0, 0], k[0, 0], mask, is_causal=True)

    torch.compiler.reset()
    compiled = torch.compile(both, fullgraph=True, dynamic=True, backend="eager")
    for keys, stance in ((5, "default"), (7, "fail_on_recompile")):
        inputs = torch.randn(2, 4, 3, 8), torch.randn(2, 2, keys, 8), torch.randn(3, keys)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(compiled(*inputs), both(*inputs), rtol=0, atol=0)


REFUSALS = {
    "dropout_p is 0.1, and gpukit's attention has no dropout": lambda f, x: f(x, x, x, None, 0.1),
    "must be tensors, not Tensor, ndarray, Tensor": lambda f, x: f(x, x.numpy(), x),
    "attn_mask must be a tensor": lambda f, x: f(x, x, x, True),
    "attn_mask is torch.int32": lambda f, x: f(x, x, x, x.int()),
    r"attn_mask has shape \[2, 4, 8, 8\]": lambda f, x: f(x[0], x[0], x[0], x),
    "need at least 2 axes": lambda f, x: f(x[0, 0, 0], x, x),
    "grouped heads need enable_gqa=True": lambda f, x: f(x, x[:, :2], x[:, :2]),
    "does not divide heads": lambda f, x: f(x, x[:, :3], x[:, :3], enable_gqa=True),
    "k is f16": lambda f, x: f(x, x.half(), x),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_a_refusal_is_one_line(torch, ours, cause):
    with pytest.raises(gpukit.GpukitError, match=cause) as raised:
        REFUSALS[cause](ours, torch.ones(2, 4, 8, 8))
    assert "\n" not in str(raised.value)
