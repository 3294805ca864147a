"""`torch.cuda`, for the one simulated GPU. There is one stream, and nothing to wait for."""

import contextlib
import types
from typing import Any

import torch

from gpukit.sanitize.driver.device import SimulatedDevice
from gpukit.sanitize.driver.launches import LAUNCH_US
from gpukit.sanitize.process import the_driver
from gpukit.targets import SM_REGISTERS, STATIC_SHARED_BYTES, WARP


def _nothing(*arguments: Any, **keywords: Any) -> None:
    pass


class _DeviceGuard(contextlib.nullcontext[None]):
    idx = 0

    def __init__(self, device: object) -> None:
        super().__init__()


class _TorchStream(contextlib.nullcontext[None]):
    cuda_stream = 0
    device = torch.device("cuda", 0)
    synchronize = wait_stream = wait_event = _nothing

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__()

    def query(self) -> bool:
        return True

    def record_event(self, event: Any = None) -> Any:
        event = event or _TorchEvent()
        event.record()
        return event


class _TorchEvent:
    __init__ = synchronize = wait = _nothing

    def record(self, stream: Any = None) -> None:
        self.time_us = the_driver().clock_us

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: "_TorchEvent") -> float:
        """PyTorch's own ops do not move the clock, and a program may divide by this."""
        return max(end.time_us - self.time_us, LAUNCH_US) / 1e3


def _properties(device: SimulatedDevice) -> types.SimpleNamespace:
    return types.SimpleNamespace(
        name=device.name,
        major=device.sm // 10,
        minor=device.sm % 10,
        total_memory=device.memory_bytes,
        multi_processor_count=device.sms,
        L2_cache_size=device.l2_bytes,
        warp_size=WARP,
        regs_per_multiprocessor=SM_REGISTERS,
        max_threads_per_multi_processor=device.target.sm_threads,
        shared_memory_per_block=STATIC_SHARED_BYTES,
        shared_memory_per_block_optin=device.target.block_shared_bytes,
        shared_memory_per_multiprocessor=device.target.sm_shared_bytes,
    )


def replace_functions() -> None:
    driver = the_driver()
    driver.cuInit(0)  # as PyTorch would have, before Triton's first call
    device = driver.device
    answers = {
        "is_available": True,
        "is_initialized": True,
        "is_current_stream_capturing": False,
        "is_bf16_supported": device.sm >= 80,
        "device_count": 1,
        "current_device": 0,
        "current_stream": _TorchStream(),
        "default_stream": _TorchStream(),
        "get_device_name": device.name,
        "get_device_capability": divmod(device.sm, 10),
        "get_device_properties": _properties(device),
        "mem_get_info": (device.memory_bytes, device.memory_bytes),
        **dict.fromkeys(("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"), 0),
        **dict.fromkeys(("init", "_lazy_init", "synchronize", "set_device", "set_stream", "empty_cache"), None),
        **dict.fromkeys(("manual_seed_all", "reset_peak_memory_stats"), None),
        "stream": _TorchStream(),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, _answering(answer))
    torch.cuda.Stream = _TorchStream
    torch.cuda.Event = _TorchEvent
    torch.cuda.device = torch.cuda.device_of = _DeviceGuard
    torch.cuda.get_rng_state = lambda device=None: torch.get_rng_state()
    torch.cuda.set_rng_state = lambda state, device=None: torch.set_rng_state(state)
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = torch.cuda.nvtx.mark = _nothing
    torch.cuda.manual_seed = torch.default_generator.manual_seed
    torch._C._cuda_getCurrentRawStream = _answering(0)


def _answering(answer: object) -> Any:
    return lambda *arguments, **keywords: answer
