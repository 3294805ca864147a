"""Gradients through the functions, beside those of the same formulas in PyTorch."""

import pytest

import gpukit
from tests.library.tensors import check_gradients, leaves, recorded_ops

pytestmark = pytest.mark.filterwarnings("ignore::gpukit.SimulatorWarning")


def test_transpose_and_permute(torch):
    check_gradients(torch, gpukit.transpose, lambda x: x.mT, leaves(torch, (3, 4)))
    check_gradients(torch, gpukit.transpose, lambda x: x.mT, leaves(torch, (2, 3, 3)))
    check_gradients(
        torch, lambda x: gpukit.permute(x, (-1, 0, 1)), lambda x: x.permute(2, 0, 1), leaves(torch, (3, 3, 3))
    )


def test_softmax(torch):
    mask = torch.arange(5) != 1
    visible = mask & torch.ones(3, 5, dtype=torch.bool).tril(2)
    check_gradients(
        torch,
        lambda x: gpukit.softmax(x, scale=-0.5, mask=mask.numpy(), causal=True),
        lambda x: (-0.5 * x).where(visible, -torch.inf).softmax(-1),
        leaves(torch, (2, 3, 5)),
    )
    (x,) = leaves(torch, (3, 5), dtype="bfloat16")
    check_gradients(torch, lambda x: gpukit.softmax(x, out_dtype="f32"), lambda x: x.softmax(-1), [x], 2**-8)
    gpukit.softmax(x, mask=[False]).sum().backward()
    assert not x.grad.any()


# The shapes of q, k and v and of any other input that gets a gradient, and the remaining options.
QKV = {"q": (2, 2, 5, 16), "k": (2, 1, 7, 16), "v": (2, 1, 7, 8)}
PACKED = {"q": (5, 2, 16), "k": (7, 1, 16), "v": (7, 1, 16)}
ATTENTION = {
    "limits": (QKV, {"causal": True, "window": 3, "kv_len": [7, 4], "mask": [True, False, *[True] * 5], "scale": 0.5}),
    "scores": ({**QKV, "bias": (2, 1, 7), "sinks": (2,)}, {"softcap": 2, "alibi": [0.5, 0.25], "return_lse": True}),
    "one sink for all": ({**QKV, "sinks": ()}, {"window": 2}),
    "packed": (PACKED, {"cu_seqlens_q": [0, 2, 2, 5], "cu_seqlens_kv": [0, 3, 4, 7], "return_lse": True}),
}


@pytest.mark.parametrize("case", ATTENTION)
def test_attention(torch, case):
    from tests.library.torch_attention import attention

    shapes, options = ATTENTION[case]
    tensors = {name: torch.tensor(value) for name, value in options.items() if isinstance(value, list)}
    check_gradients(
        torch,
        lambda *inputs: gpukit.attention(**dict(zip(shapes, inputs, strict=True)), **options),
        lambda *inputs: attention(**dict(zip(shapes, inputs, strict=True)), **options | tensors),
        leaves(torch, *shapes.values(), dtype="float16"),
        4e-3,
    )


def test_attention_where_a_result_is_unused(torch):
    """Or was never made, as in a graph that was traced for inference."""
    from tests.library.torch_attention import attention

    inputs = leaves(torch, *QKV.values(), dtype="float16")
    check_gradients(torch, lambda *qkv: torch.ops.gpukit.attention(*qkv, *[None] * 8)[0], attention, inputs, 4e-3)
    *inputs, v = inputs
    check_gradients(
        torch,
        lambda q, k: gpukit.attention(q, k, v.detach(), return_lse=True)[1],
        lambda q, k: attention(q, k, v.detach().double(), return_lse=True)[1],
        inputs,
        4e-3,
    )


def test_attentions_gradient_is_one_call_that_does_only_what_is_needed(torch):
    shapes = (*QKV.values(), (5, 7), (2,))
    q, k, v, bias, sinks = (torch.empty(shape, device="meta", requires_grad=True) for shape in shapes)
    o = gpukit.attention(q, k, v, bias=bias.detach(), sinks=sinks, variant="fused")
    for is_deterministic in (True, False):
        torch.use_deterministic_algorithms(is_deterministic)
        with recorded_ops() as calls:
            o.backward(o, retain_graph=True)
        [(op, positional, keywords)] = calls
        assert op.name() == "gpukit::attention_backward" and positional[-1] is None  # dlse
        assert keywords["deterministic"] is is_deterministic and keywords["return_dsinks"]
        assert not keywords.keys() & {"return_dbias", "variant"}


def test_a_gradient_that_an_op_lacks_is_refused_in_the_backward_pass_too(torch):
    x = torch.empty(1, 1, 4, 4, device="meta", requires_grad=True)
    (dx,) = torch.autograd.grad(gpukit.attention(x, x, x).sum(), x, create_graph=True)
    with pytest.raises(gpukit.InputError, match="attention_backward has none"):
        dx.sum().backward()
    with pytest.raises(gpukit.InputError, match="einsum has none"):
        torch.ops.gpukit.einsum([x], spec="abcd->a")[0].sum().backward()


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((3, 4), (4, 5)),
        ((4,), (4,)),
        ((4,), (2, 4, 5)),
        ((2, 3, 4), (4,)),
        ((2, 1, 3, 4), (3, 4, 5)),
        ((1, 3, 4), (1, 1, 4, 1)),
    ],
    ids=str,
)
def test_matmul_of_any_ranks(torch, a, b):
    check_gradients(torch, gpukit.matmul, torch.matmul, leaves(torch, a, b))


@pytest.mark.parametrize("activation", [None, "relu", "gelu", "gelu-tanh", "silu"])
def test_matmul_with_every_option(torch, activation):
    functional = torch.nn.functional
    functions = {"gelu-tanh": lambda y: functional.gelu(y, approximate="tanh"), None: lambda y: y}
    activated = functions.get(activation) or getattr(functional, activation)
    options = {"alpha": 0.5, "beta": -2, "trans_a": True, "trans_b": True, "activation": activation}
    check_gradients(
        torch,
        lambda a, b, c, bias: gpukit.matmul(a, b, c=c, bias=bias, **options),
        lambda a, b, c, bias: activated(0.5 * a.mT @ b.mT - 2 * c + bias),
        leaves(torch, (2, 4, 4), (4, 4), (4, 1), (4,), dtype="float32"),
        2e-6,
    )


def test_a_layers_gradients_are_two_products_in_its_own_type_and_order(torch):
    x, weight = leaves(torch, (2, 8, 16), (24, 16), dtype="bfloat16")
    y = gpukit.matmul(x, weight.T, out_dtype="f32")
    with recorded_ops() as calls:
        dx, dweight = torch.autograd.grad(y, (x, weight), torch.ones_like(y))
    assert [(a.shape, a.dtype, b.dtype) for _, (a, b, *_), _ in calls] == [
        ((2, 8, 24), torch.bfloat16, torch.bfloat16),
        ((24, 16), torch.bfloat16, torch.bfloat16),
    ]
    assert dx.is_contiguous() and dweight.is_contiguous()


def test_a_wider_bias_has_its_gradient_summed_in_its_own_type(torch):
    bias = torch.zeros(1, requires_grad=True)
    y = gpukit.matmul(torch.ones(2, 1).half(), torch.ones(1, 1).half(), bias=bias)
    y.backward(torch.full_like(y, 60000))
    assert bias.grad.item() == 120000


def test_gradients_of_gradients(torch):
    def second(function):
        return lambda a, b: torch.autograd.grad(function(a, b).square().sum(), (a, b), create_graph=True)

    ours = second(lambda a, b: gpukit.softmax(gpukit.matmul(a, b)))
    check_gradients(torch, ours, second(lambda a, b: (a @ b).softmax(-1)), leaves(torch, (3, 4), (4, 5)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, y: gpukit.ger(1, y[0], x[0], y), "y needs a gradient, and ger has none"),
        (lambda x, y: gpukit.contract("ij,jk", y, x), "b needs a gradient, and contract has none"),
        (lambda x, y: gpukit.einsum("ij,jk", y, x), "operand 1 needs a gradient, and einsum has none"),
        (lambda x, y: gpukit.conv2d(x[None, None], y[None, None]), "x needs a gradient, and conv2d has none"),
        (lambda x, y: gpukit.matmul(x, y, scale_b=y[0]), "a needs a gradient, and matmul with fp8 or scales has none"),
        (lambda x, y: gpukit.attention(x, y, y, alibi=x), "alibi needs a gradient, and an ALiBi slope has none"),
        (lambda x, y: gpukit.attention(x, y, y, page_table=y), "and attention with a page_table has none"),
        (lambda x, y: gpukit.softmax(x, out=y), "x needs a gradient, and a call with out has none"),
        (lambda x, y: gpukit.softmax(y, out=x), "out needs a gradient, and a call with out has none"),
        (lambda x, y: gpukit.matmul(y.numpy(), x), "b needs a gradient, and this call has none"),
    ],
)
def test_a_gradient_is_never_dropped(torch, call, message):
    with pytest.raises(gpukit.InputError, match=message):
        call(torch.ones(2, 2, requires_grad=True), torch.ones(2, 2))


def test_function_transforms_are_refused(torch):
    with pytest.raises(gpukit.InputError, match=r"a call under torch\.func has none"):
        torch.func.grad(lambda x: gpukit.softmax(x).sum())(torch.ones(2))
