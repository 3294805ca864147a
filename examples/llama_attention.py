"""A Llama-style attention block whose attention runs through gpukit, checked against PyTorch's.

    python examples/llama_attention.py                  # CPU tensors: on the GPU if there is one, else the simulator
    python examples/llama_attention.py --device cuda    # tensors on the GPU, used in place

It has rotary positions, grouped key and value heads, and a KV cache. Its weights are random.
"""

import argparse
import sys
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

import gpukit


@dataclass
class Cache:
    keys: Tensor  # [batch, kv_heads, capacity, dim], as are the values
    values: Tensor
    real: Tensor  # [batch, capacity]: false for padding
    length: Tensor  # slots in use; on the device, so that every decoding step is the same call


def with_gpukit(q: Tensor, cache: Cache) -> Tensor:
    """The whole cache goes in. kv_len hides its unused end, and the causal limit counts back from there."""
    mask = cache.real[:, None, None, :]
    return gpukit.attention(q, cache.keys, cache.values, mask=mask, causal=True, kv_len=cache.length)


def with_pytorch(q: Tensor, cache: Cache) -> Tensor:
    queries, used = q.shape[2], int(cache.length)
    causal = torch.ones(queries, used, dtype=torch.bool, device=q.device).tril(used - queries)
    k, v, mask = cache.keys[:, :, :used], cache.values[:, :, :used], cache.real[:, None, None, :used] & causal
    o = scaled_dot_product_attention(q.float(), k.float(), v.float(), attn_mask=mask, enable_gqa=True)
    return o.nan_to_num()  # a padding token sees no key, for which older releases give NaN


class Block(nn.Module):
    def __init__(self, heads: int, kv_heads: int, dim: int) -> None:
        super().__init__()
        self.split, self.dim, width = (heads, kv_heads, kv_heads), dim, heads * dim
        self.norm = nn.RMSNorm(width)
        self.qkv, self.out = nn.Linear(width, sum(self.split) * dim, bias=False), nn.Linear(width, width, bias=False)
        nn.init.normal_(self.qkv.weight, std=width**-0.5)

    def new_cache(self, real: Tensor) -> Cache:
        """It starts as NaN, to show that unused slots never reach a result."""
        keys = self.qkv.weight.new_full((len(real), self.split[1], real.shape[1], self.dim), torch.nan)
        return Cache(keys, keys.clone(), real, torch.zeros((), dtype=torch.int32, device=real.device))

    def rotated(self, x: Tensor, positions: Tensor) -> Tensor:
        angles = positions[:, None, :, None] * 500_000 ** -(torch.arange(0, self.dim, 2, device=x.device) / self.dim)
        (first, second), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)

    def forward(self, x: Tensor, cache: Cache) -> tuple[Tensor, Tensor]:
        """The block's output, and how far gpukit's attention was from PyTorch's."""
        slots = cache.length + torch.arange(x.shape[1], device=x.device)
        positions = (cache.real.cumsum(1) - 1)[:, slots]
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (-1, self.dim)).transpose(1, 2).split(self.split, 1)
        q = self.rotated(q, positions)
        cache.keys[:, :, slots], cache.values[:, :, slots] = self.rotated(k, positions), v
        cache.length += x.shape[1]
        o = with_gpukit(q, cache)
        return x + self.out(o.transpose(1, 2).flatten(2)), (o - with_pytorch(q, cache)).abs().max()


@torch.no_grad()
def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    options = parser.parse_args(arguments)
    device, dtype = options.device, getattr(torch, options.dtype)
    heads, kv_heads, dim, prompt, steps = (32, 8, 128, 1000, 16) if device == "cuda" else (4, 2, 64, 70, 3)

    torch.manual_seed(0)
    block, errors = Block(heads, kv_heads, dim).to(device, dtype), {}
    for name, padding in {"prefill": [0], "left-padded batch": [0, 5, prompt - 3]}.items():
        cache = block.new_cache((torch.arange(2 * prompt) >= torch.tensor(padding)[:, None]).to(device))
        x, errors[name] = block(torch.randn(len(padding), prompt, heads * dim).to(device, dtype), cache)
    for step in range(1, steps + 1):
        x, errors[f"decoding, step {step}"] = block(x[:, -1:], cache)

    limit = 4 * torch.finfo(dtype).eps  # values reach about 4, and both they and the weights are rounded
    for name, error in errors.items():
        print(f"{name:20} differs from PyTorch by at most {error:.1e}: {'ok' if error <= limit else 'WRONG'}")
    return 0 if all(error <= limit for error in errors.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
