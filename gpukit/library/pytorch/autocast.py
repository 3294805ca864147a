"""What `torch.autocast` does to the operands of PyTorch's own attention."""

import torch
from torch import Tensor


def autocast(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The three in autocast's type, where it is on. It leaves f64 alone."""
    if not torch._C._is_any_autocast_enabled():  # the public question takes a device, which is slow to fetch
        return q, k, v
    device = q.device.type
    if not (torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)):
        return q, k, v
    dtype = torch.get_autocast_dtype(device)
    q, k, v = (x.to(dtype) if x.is_floating_point() and x.dtype is not torch.float64 else x for x in (q, k, v))
    return q, k, v
