"""Finds the PTX in what a program loads: PTX text, a cubin or a fat binary."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass

from gpukit.backends.ptxas import declared_target
from gpukit.sanitize.driver import fatbins
from gpukit.sanitize.driver.cubins import CUBIN_MAGIC, Cubin
from gpukit.sanitize.driver.device_linking import link_units
from gpukit.sanitize.driver.pointers import read_bytes
from gpukit.sanitize.driver.status import CudaStatus, NotSimulated, demand


@dataclass(frozen=True)
class Image:
    ptx: str
    cubin: Cubin | None = None  # if the PTX came from one


def read_image(address: int, sm: int, ptx_of: Callable[[Cubin], str]) -> Image:
    """What a GPU of this compute capability would run."""
    magic = read_bytes(address, 4)
    if magic == fatbins.WRAPPER_MAGIC:
        return _from_units(fatbins.unwrap(address), sm, ptx_of)
    if magic == fatbins.FATBIN_MAGIC:
        return _from_fatbin(address, sm, ptx_of)
    if magic == CUBIN_MAGIC:
        return _from_cubin(Cubin.at(address), sm, ptx_of)
    ptx = ctypes.string_at(address).decode(errors="replace")
    demand(".version" in ptx, CudaStatus.INVALID_IMAGE)
    built_for, suffix = declared_target(ptx)
    if not _runs_on(sm, built_for, suffix):
        raise _built_for_another_gpu([f"sm_{built_for}{suffix}"], sm, CudaStatus.INVALID_PTX)
    return Image(ptx)


def _from_units(addresses: list[int], sm: int, ptx_of: Callable[[Cubin], str]) -> Image:
    """With -rdc there are several. NVIDIA's device runtime is among them, and has no PTX."""
    images = []
    failures = []
    for address in addresses:
        try:
            images.append(_from_fatbin(address, sm, ptx_of))
        except NotSimulated as failure:
            failures.append(failure)
    if not images:
        raise failures[0]
    return images[0] if len(images) == 1 else Image(link_units([image.ptx for image in images]))


def _from_cubin(cubin: Cubin, sm: int, ptx_of: Callable[[Cubin], str]) -> Image:
    if not _runs_on(sm, cubin.sm, "f"):
        raise _built_for_another_gpu([f"sm_{cubin.sm}"], sm, CudaStatus.NO_BINARY_FOR_GPU)
    if not (ptx := ptx_of(cubin)):
        cause = f"a module has machine code but no PTX; build it with -lineinfo, or with -arch=compute_{cubin.sm}"
        raise NotSimulated(cause, CudaStatus.INVALID_IMAGE)
    return Image(ptx, cubin)


def _from_fatbin(address: int, sm: int, ptx_of: Callable[[Cubin], str]) -> Image:
    """The newest code that suits the GPU and has PTX."""
    entries = list(fatbins.entries(address))
    suitable = [entry for entry in entries if _runs_on(sm, entry.sm, entry.suffix or ("" if entry.is_ptx else "f"))]
    if not suitable:
        targets = sorted({f"sm_{entry.sm}{entry.suffix}" for entry in entries})
        raise _built_for_another_gpu(targets, sm, CudaStatus.NO_BINARY_FOR_GPU)
    *others, best = sorted(suitable, key=lambda entry: (entry.sm, entry.suffix, entry.is_ptx))
    if not best.is_ptx:
        cubin = Cubin(best.read())
        older_ptx = [entry for entry in others if entry.is_ptx]
        if ptx_of(cubin) or not older_ptx:
            return _from_cubin(cubin, sm, ptx_of)
        best = older_ptx[-1]
    return Image(best.read().rstrip(b"\0").decode(errors="replace"))


def _runs_on(sm: int, built_for: int, suffix: str) -> bool:
    """PTX runs on all later GPUs. An "f" target or a cubin runs on later ones of its family, and an "a" on none."""
    return built_for <= sm and {"": True, "f": built_for // 10 == sm // 10, "a": built_for == sm}[suffix]


def _built_for_another_gpu(targets: list[str], sm: int, status: CudaStatus) -> NotSimulated:
    built_for = " and ".join(targets) or "no GPU"
    return NotSimulated(
        f"a module was built for {built_for}, and the GPU is sm_{sm}; choose another with --arch", status
    )
