"""pytest runs this file under `gpukit sanitize`."""

import threading

import pytest
import torch
import triton
import triton.language as tl


@triton.autotune([triton.Config({}, num_warps=1)] * 2, key=[])
@triton.jit
def double(source_ptr, result_ptr, n):
    at = tl.arange(0, 32)
    tl.store(result_ptr + at, 2 * tl.load(source_ptr + at, at < n), at < n)  # the access


class Double(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        y = torch.empty(x.shape, device=x.device)
        double[(1,)](x, y, x.numel())
        return y

    @staticmethod
    def backward(context, gradient):
        assert gradient.is_cuda
        return Double.forward(context, gradient.contiguous())


def test_tensors_know_their_device():
    host = torch.ones(3)
    x = host.cuda()
    x += 1
    assert torch.cuda.is_available() and (x.device, x.cpu().device) == (torch.device("cuda:0"), torch.device("cpu"))
    assert (x * 2).is_cuda and x[1:].is_cuda and host.to("cuda", torch.half).is_cuda and not host.copy_(host).is_cuda
    assert (host.tolist(), x.tolist()) == ([1] * 3, [2] * 3)
    assert not host.copy_(x).is_cuda
    made = []
    thread = threading.Thread(target=lambda: made.append(torch.zeros(1, device="cuda").is_cuda))
    thread.start()
    thread.join()
    assert made == [True]


def test_the_default_device_generators_and_checkpoints(tmp_path):
    torch.set_default_device("cuda")
    x = torch.rand(3, generator=torch.Generator("cuda").manual_seed(1))
    torch.set_default_device(None)
    assert x.is_cuda and not torch.ones(1).is_cuda and isinstance(torch.default_generator, torch.Generator)
    torch.save(x, tmp_path / "x.pt")
    loaded = torch.load(tmp_path / "x.pt", map_location="cuda")
    assert loaded.is_cuda and loaded.tolist() == x.tolist()


def test_training():
    layer = torch.nn.Linear(1, 5, bias=False).cuda()
    before = layer.weight.detach().clone()
    optimizer = torch.optim.SGD(layer.parameters(), lr=1)
    Double.apply(layer(torch.ones(1, device="cuda"))).sum().backward()
    optimizer.step()
    assert layer.weight.is_cuda
    torch.testing.assert_close(layer.weight, before - 2)


def test_a_tensor_on_the_host_is_refused():
    with pytest.raises(ValueError, match="cpu tensor"):
        Double.apply(torch.ones(5))


def test_an_overrun_that_the_test_does_not_notice():
    double[(1,)](torch.ones(5, device="cuda"), torch.ones(4, device="cuda"), 5)
