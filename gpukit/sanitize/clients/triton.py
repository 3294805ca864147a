"""Triton's own CUDA driver runs on gpukit's libcuda. It only has to load PTX, and to time each kernel just once."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from gpukit.sanitize.driver.launches import LAUNCH_US
from gpukit.sanitize.process import the_driver


def adapt(triton: Any) -> None:
    _load_ptx(triton.compiler.CompiledKernel)
    _name_arguments(triton.runtime.JITFunction)
    triton.testing.do_bench = triton.testing.do_bench_cudagraph = _run_once


def _load_ptx(compiled_kernel: Any) -> None:
    initialize = compiled_kernel.__init__

    @functools.wraps(initialize)
    def with_ptx(kernel: Any, *arguments: Any, **keywords: Any) -> None:
        initialize(kernel, *arguments, **keywords)
        kernel.kernel = kernel.asm["ptx"].encode() if "ptx" in kernel.asm else kernel.kernel

    compiled_kernel.__init__ = with_ptx


def _name_arguments(jit_function: Any) -> None:
    """So that a finding calls a tensor by its parameter."""
    run = jit_function.run

    @functools.wraps(run)
    def run_with_names(function: Any, *arguments: Any, **keywords: Any) -> Any:
        driver = the_driver()
        for name, value in [*zip(function.arg_names, arguments, strict=False), *keywords.items()]:
            if getattr(value, "is_cuda", False) and (region := driver.region_at(value.data_ptr())):
                driver.argument_names.setdefault(region.base, name)
        try:
            return run(function, *arguments, **keywords)
        finally:
            driver.argument_names.clear()

    jit_function.run = run_with_names


def _run_once(
    fn: Callable[[], object],
    *unused: object,
    quantiles: Sequence[float] | None = None,
    return_mode: str = "mean",
    **options: object,
) -> float | list[float]:
    """Stands in for `do_bench`. So the autotuner checks every config, and takes the first."""
    fn()
    milliseconds = LAUNCH_US / 1e3
    if quantiles and len(quantiles) > 1:
        return [milliseconds] * len(quantiles)
    return [milliseconds] if return_mode == "all" and not quantiles else milliseconds
