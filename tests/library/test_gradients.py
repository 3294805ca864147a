"""Gradients through the functions, beside those of the same formulas in PyTorch."""

import pytest

import gpukit
from tests.library.tensors import recorded_ops

pytestmark = pytest.mark.filterwarnings("ignore::gpukit.SimulatorWarning")


def leaves(torch, *shapes, dtype="float64"):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(getattr(torch, dtype)).requires_grad_() for shape in shapes]


def results_and_gradients(torch, function, inputs):
    results = function(*inputs)
    results = results if isinstance(results, tuple) else (results,)
    generator = torch.Generator().manual_seed(1)
    weights = [torch.randn(each.shape, generator=generator).bfloat16().to(each.dtype) for each in results]
    return [*results, *torch.autograd.grad(results, inputs, weights)]


def check(torch, ours, theirs, inputs, tolerance=1e-12):
    """`theirs` runs in f64. The tolerance is relative to each result's largest element."""
    exact = results_and_gradients(torch, theirs, [each.detach().double().requires_grad_() for each in inputs])
    for got, wanted in zip(results_and_gradients(torch, ours, inputs), exact, strict=True):
        torch.testing.assert_close(got.double(), wanted, rtol=0, atol=tolerance * wanted.abs().max().item())


def test_transpose_and_permute(torch):
    check(torch, gpukit.transpose, lambda x: x.mT, leaves(torch, (3, 4)))
    check(torch, gpukit.transpose, lambda x: x.mT, leaves(torch, (2, 3, 3)))
    check(torch, lambda x: gpukit.permute(x, (-1, 0, 1)), lambda x: x.permute(2, 0, 1), leaves(torch, (3, 3, 3)))


def test_softmax(torch):
    mask = torch.arange(5) != 1
    visible = mask & torch.ones(3, 5, dtype=torch.bool).tril(2)
    check(
        torch,
        lambda x: gpukit.softmax(x, scale=-0.5, mask=mask.numpy(), causal=True),
        lambda x: (-0.5 * x).where(visible, -torch.inf).softmax(-1),
        leaves(torch, (2, 3, 5)),
    )
    (x,) = leaves(torch, (3, 5), dtype="bfloat16")
    check(torch, lambda x: gpukit.softmax(x, out_dtype="f32"), lambda x: x.softmax(-1), [x], 2**-8)
    gpukit.softmax(x, mask=[False]).sum().backward()
    assert not x.grad.any()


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
    check(torch, gpukit.matmul, torch.matmul, leaves(torch, a, b))


@pytest.mark.parametrize("activation", [None, "relu", "gelu", "gelu-tanh", "silu"])
def test_matmul_with_every_option(torch, activation):
    functional = torch.nn.functional
    functions = {"gelu-tanh": lambda y: functional.gelu(y, approximate="tanh"), None: lambda y: y}
    activated = functions.get(activation) or getattr(functional, activation)
    options = {"alpha": 0.5, "beta": -2, "trans_a": True, "trans_b": True, "activation": activation}
    check(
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
    check(torch, ours, second(lambda a, b: (a @ b).softmax(-1)), leaves(torch, (3, 4), (4, 5)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, y: gpukit.ger(1, y[0], x[0], y), "y needs a gradient, and ger has none"),
        (lambda x, y: gpukit.contract("ij,jk", y, x), "b needs a gradient, and contract has none"),
        (lambda x, y: gpukit.einsum("ij,jk", y, x), "operand 1 needs a gradient, and einsum has none"),
        (lambda x, y: gpukit.conv2d(x[None, None], y[None, None]), "x needs a gradient, and conv2d has none"),
        (lambda x, y: gpukit.matmul(x, y, scale_b=y[0]), "a needs a gradient, and matmul with fp8 or scales has none"),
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
