"""PTX from nvcc or Triton, with the launch that goes with it."""

import dataclasses
import importlib
import subprocess
from pathlib import Path

import numpy as np
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource

from recipes import CORPUS, SCRATCH
from recipes.buffers import DTYPES, Buffer, Descriptor

TRITON_TYPES = {"f16": "fp16", "bf16": "bf16", "f32": "fp32", "f64": "fp64", "i8": "i8", "i32": "i32"}
TRITON_TYPES |= {"e4m3": "fp8e4nv", "e5m2": "fp8e5"}


def cdiv(a, b):
    return -(-a // b)


@dataclasses.dataclass
class Launch:
    source: str
    ptx: str
    grid: list
    block: list
    shared: int
    args: list
    finding: str = None
    needs: tuple = ()  # regular expressions the PTX must match
    note: str = None  # the one complaint that ptxas may have


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, cwd=CORPUS / "sources")
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def nvcc(source, grid, block, args, shared=0, arch="sm_80", **more):
    output = Path(SCRATCH.name) / "nvcc.ptx"
    run("nvcc", "-ptx", "-O3", f"-arch={arch}", source, "-o", str(output))
    return Launch(source, output.read_text(), grid, block, shared, args, **more)


def compile_triton(where, arch, grid, args, constants, options, **more):
    """Compile `module.kernel` with the hints, and expand the arguments, as Triton's launcher does."""
    module, name = where.split(".")
    kernel = getattr(importlib.import_module(module), name)
    assert kernel.arg_names[len(args) :] == list(constants)
    signature, hints = {}, {}
    for i, (param, arg) in enumerate(zip(kernel.arg_names, args, strict=False)):
        if isinstance(arg, Descriptor):
            layout = ""
            if arg.swizzle is not None:
                bits = 8 * np.dtype(DTYPES[arg.buffer.dtype]).itemsize
                layout = f",NVMMASharedLayout({arg.swizzle}, {bits}, {len(arg.block)})"
            signature[param] = f"tensordesc<{TRITON_TYPES[arg.buffer.dtype]}{list(arg.block)}{layout}>"
        elif isinstance(arg, Buffer):
            signature[param] = "*" + TRITON_TYPES[arg.dtype]
        else:
            signature[param] = "fp32" if isinstance(arg, float) else "i32"
        if isinstance(arg, Buffer) or (isinstance(arg, int) and arg % 16 == 0):
            hints[(i,)] = [["tt.divisibility", 16]]
    signature.update(dict.fromkeys(constants, "constexpr"))
    source = (GluonASTSource if kernel.is_gluon() else ASTSource)(kernel, signature, constants, hints)
    compiled = triton.compile(source, target=GPUTarget("cuda", arch, 32), options=options)
    meta = compiled.metadata
    assert meta.profile_scratch_size == 0 and meta.num_ctas == 1
    maps, flat = list(meta.tensordesc_meta or []), []
    for arg in args:
        if not isinstance(arg, Descriptor):
            flat.append(arg)
            continue
        # A descriptor becomes a CUtensorMap, then the shape (i32), then the strides in elements (i64).
        info, shape = maps.pop(0), arg.buffer.shape
        box, swizzle = list(info["block_size"]), [0, 32, 64, 128][info["swizzle"]]
        size = np.dtype(DTYPES[arg.buffer.dtype]).itemsize
        assert info["elem_size"] == size and not info["fp4_padded"] and len(box) == len(shape)
        # What cuTensorMapEncodeTiled demands.
        assert max(box) <= 256 and shape[-1] * size % 16 == 0 and box[-1] * size % 16 == 0
        assert swizzle == 0 or box[-1] * size == swizzle
        strides = [int(np.prod(shape[i + 1 :])) for i in range(len(shape))]
        flat += [{"tensor_map": arg.buffer, "box": box, "swizzle": swizzle}, *shape, *strides]
    assert not maps
    scratch = int(np.prod(grid)) * meta.global_scratch_size
    flat += [Buffer("scratch", "u8", shape=(scratch,)) if scratch else 0, 0]  # the global and the profile scratch
    return Launch(module + ".py", compiled.asm["ptx"], grid, [32 * meta.num_warps], meta.shared, flat, **more)
