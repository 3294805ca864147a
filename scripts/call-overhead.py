#!/usr/bin/env python3
"""Measures the CPU time of a repeated call on device arrays, against a driver whose calls do nothing.

It needs what the stand-in driver's tests do, and PyTorch. The tensors are real CPU tensors that claim to be on a GPU,
so the figures include PyTorch's attribute reads and its CPU allocator, and no time in NVIDIA's driver.
Each is the median of many rounds, with the least in brackets.
"""

import ctypes
import os
import shutil
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import gpukit
from gpukit.backends.ptxas import find_ptxas
from tests.standin.build import build

CALLS, ROUNDS = 200, 61


def calls(empty: Callable[..., Any]) -> dict[str, Callable[[], Any]]:
    x, a, b, c = (empty(256, 256) for _ in range(4))
    q, k, v, o = (empty(1, 2, 256, 64) for _ in range(4))
    last, cache, lengths = empty(1, 2, 1, 64), empty(1, 2, 4096, 64), empty(1, dtype="int32")
    packed, offsets = empty(256, 2, 64), empty(3, dtype="int32")
    pool, table = empty(256, 2, 16, 64), empty(1, 256, dtype="int32")
    row, image, weights = empty(256), empty(1, 16, 16, 32), empty(3, 3, 32, 32)
    return {
        "`transpose(x)`": lambda: gpukit.transpose(x),
        "`softmax(x, causal=True)`": lambda: gpukit.softmax(x, causal=True),
        "`ger(alpha, x, y, a)`": lambda: gpukit.ger(0.5, row, row, a),
        "`matmul(a, b)`": lambda: gpukit.matmul(a, b),
        "`matmul(a, b, c=c, beta=1, out=c)`": lambda: gpukit.matmul(a, b, c=c, beta=1, out=c),
        "`matmul(a, b, bias=bias, activation=...)`": lambda: gpukit.matmul(a, b, bias=row, activation="gelu"),
        "`einsum(spec, a, b, c)`": lambda: gpukit.einsum("ij,jk,kl->il", a, b, c),
        "`contract(spec, a, b, sizes={...})`": lambda: gpukit.contract("ik,kj->ij", a, b, sizes={"i": 256}),
        "`conv2d(x, w, padding=1)`": lambda: gpukit.conv2d(image, weights, padding=1),
        "`attention(q, k, v, causal=True)`": lambda: gpukit.attention(q, k, v, causal=True),
        "the same, with `out=`": lambda: gpukit.attention(q, k, v, causal=True, out=o),
        "decoding, with `kv_len` on the GPU": lambda: gpukit.attention(last, cache, cache, kv_len=lengths),
        "decoding, with `kv_len` as a list": lambda: gpukit.attention(last, cache, cache, kv_len=[100]),
        "decoding, from pages": lambda: gpukit.attention(last, pool, pool, kv_len=lengths, page_table=table),
        "a packed batch": lambda: gpukit.attention(packed, packed, packed, cu_seqlens_q=offsets, cu_seqlens_kv=offsets),
    }


def measure() -> None:
    import pycuda.autoprimaryctx
    import pycuda.tools
    import torch
    from pycuda import gpuarray

    from gpukit.torch import scaled_dot_product_attention as sdpa
    from tests.library.posing import torch_on_the_gpu

    data_ptr, pool = torch.Tensor.data_ptr, pycuda.tools.DeviceMemoryPool()
    torch_on_the_gpu()
    columns = (
        calls(lambda *shape, dtype="float16": torch.zeros(shape, dtype=getattr(torch, dtype))),
        calls(lambda *shape, dtype="float16": gpuarray.empty(shape, dtype, pool.allocate)),
    )
    q = torch.zeros(1, 2, 256, 64, dtype=torch.float16)
    learned = torch.nn.Parameter(q.clone())
    columns[0].update(
        {
            "`scaled_dot_product_attention(q, k, v, is_causal=True)`": lambda: sdpa(q, q, q, is_causal=True),
            "`attention`, where q needs a gradient": lambda: gpukit.attention(learned, q, q, causal=True),
        }
    )
    for column in columns:
        for call in column.values():
            call()
    # From here on nothing runs, so the disguise can be made of built-ins, which cost what the real methods do.
    torch.Tensor.data_ptr, torch.Tensor.is_cuda, torch.Tensor.get_device = data_ptr, True, int
    torch._C._cuda_getCurrentRawStream = abs
    toggle_idle = ctypes.CDLL(os.environ["STANDIN_LIBRARY"]).standin_toggle_idle
    toggle_idle()
    timers = {
        name: [timeit.Timer(column[name], timer=time.thread_time) for column in columns if name in column]
        for name in columns[0]
    }
    times = {timer: [] for row in timers.values() for timer in row}
    for _ in range(ROUNDS):
        for timer, own in times.items():
            own.append(timer.timeit(CALLS) / CALLS * 1e6)
    print("| call | PyTorch, µs | pycuda, µs |\n|---|---|---|")
    for name, row in timers.items():
        print(f"| {name} |", *(f"{np.median(times[timer]):.1f} ({min(times[timer]):.1f}) |" for timer in row))
    toggle_idle()


def main() -> int:
    if "STANDIN_LIBRARY" in os.environ:
        measure()
        return 0
    if not (nvcc := shutil.which("nvcc")):
        sys.exit("error: the stand-in driver needs a CUDA toolkit, and nvcc is not on PATH")
    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, **build(Path(folder), nvcc, find_ptxas()), "STANDIN_SM": "90"}
        return subprocess.run([sys.executable, __file__], env=environment).returncode


if __name__ == "__main__":
    sys.exit(main())
