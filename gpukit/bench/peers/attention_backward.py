"""The backward pass of each fused back end of PyTorch's attention. Its forward pass runs once, and is not timed."""

import functools
from typing import Any

from gpukit.bench.peers import attention
from gpukit.bench.peers.libraries import TORCH, Peer, PeerCall, Prepare, Tensors
from gpukit.errors import UnsupportedError
from gpukit.ops.attention_backward.problem import AttentionBackward

_SAVE_AN_LSE = ("flash", "cudnn", "efficient", "varlen")


def _backward(torch: Any, problem: AttentionBackward, tensors: Tensors, forward: Prepare) -> PeerCall:
    if problem.dlse or problem.return_dsinks or problem.deterministic:
        raise UnsupportedError("it is not compared with dlse, return_dsinks or deterministic")
    names = ["q", "k", "v", *["bias"] * problem.return_dbias]
    leaves = {name: tensors[name].detach().requires_grad_() for name in names}
    saved = []

    def save(tensor: Any) -> Any:
        saved.append(tensor.data)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor):
        o = forward(torch, problem.forward, {**tensors, **leaves})()["o"]
    _replace_results(o.data, saved, tensors)

    def work() -> Tensors:
        gradients = torch.autograd.grad(o, [*leaves.values()], tensors["do"], retain_graph=True)
        return {f"d{name}": gradient for name, gradient in zip(names, gradients, strict=True)}

    return work


def _replace_results(o: Any, saved: list[Any], tensors: Tensors) -> None:
    """Puts the operands o and lse in place of those that the back end saved, so that it has the reference's inputs."""
    lse = tensors["lse"]
    if lse.ndim == 2:  # packed sequences, whose heads come first there
        candidates = [own.T for own in saved if own.dtype == lse.dtype and own.shape == lse.T.shape]
    else:  # some back ends pad it, or give it a last axis of 1
        padded = [own for own in saved if own.dtype == lse.dtype and own.ndim >= 3 and own.shape[3:] in ((), (1,))]
        candidates = [own[:, :, : lse.shape[2]] for own in padded]
    if len(candidates) != 1:
        raise UnsupportedError("this back end saves no single log-sum-exp for the case")
    candidates[0].view(lse.shape).copy_(lse)
    o.copy_(tensors["o"])


PEERS = tuple(
    Peer(peer.name, TORCH, functools.partial(_backward, forward=peer.prepare), peer.family)
    for peer in attention.PEERS
    if peer.name in _SAVE_AN_LSE
)
