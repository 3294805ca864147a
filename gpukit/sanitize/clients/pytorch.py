"""Under a torch function mode, `device="cuda"` tensors live on the CPU, and PyTorch's own ops run there.

Each storage is marked as the GPU's or not. A marked one gets an address on the simulated device when its `data_ptr`
is first asked for, so kernels work on its bytes in place.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _device

from gpukit.sanitize.clients import torch_cuda

_GPU = torch.device("cuda", 0)
_MARK = "_gpukit_on_gpu"  # an attribute of a storage
_Tensor = torch.Tensor
_BACKWARD = (_Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_backward = threading.local()  # its `on_gpu` says where the running backward pass began


def adapt(module: Any) -> None:
    torch_cuda.replace_functions()
    _CudaOnCpu().__enter__()
    _enter_mode_in(threading.Thread, "_bootstrap_inner")  # a mode belongs to one thread
    _adapt_custom_backward()
    torch.Generator = _HostGenerator
    torch.serialization.register_package(0, lambda storage: None, _restore)


def _is_on_gpu(tensor: Any) -> bool:
    return tensor.layout == torch.strided and torch._C._has_storage(tensor) and hasattr(tensor.untyped_storage(), _MARK)


def _mark(value: Any) -> None:
    for tensor in _tensors(value):
        if tensor.layout == torch.strided and torch._C._has_storage(tensor):
            setattr(tensor.untyped_storage(), _MARK, True)


def _tensors(value: Any) -> Iterator[Any]:
    if isinstance(value, _Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _tensors(item)


def _device_address(tensor: Any) -> int:
    from gpukit.sanitize.driver.pointers import host_array
    from gpukit.sanitize.process import the_driver

    storage = tensor.untyped_storage()
    place = storage.data_ptr(), storage.nbytes()
    if not storage.nbytes():
        return 0
    driver = the_driver()
    with driver.lock:
        while _unmapped:
            driver.unmap_from_device(_unmapped.pop())
        mapping = getattr(storage, "_gpukit_mapping", None)
        if mapping is None or mapping.place != place:  # resize_ moves a storage
            mapping = storage._gpukit_mapping = _Mapping(place, driver.map_on_device(host_array(*place), defined=True))
    return int(mapping.region.base + tensor.data_ptr() - storage.data_ptr())


_unmapped: list[Any] = []  # the regions of freed storages. The collector may free one in the middle of a launch


class _Mapping:
    """A storage's region on the device, which goes when the storage drops this."""

    def __init__(self, place: tuple[int, int], region: Any) -> None:
        self.place = place  # its address on the host, and its size
        self.region = region
        weakref.finalize(self, _unmapped.append, region)


# What a tensor on the GPU answers.
_QUERIES: dict[Any, Callable[[Any], Any]] = {
    _Tensor.device.__get__: lambda tensor: _GPU,
    _Tensor.is_cuda.__get__: lambda tensor: True,
    _Tensor.is_cpu.__get__: lambda tensor: False,
    _Tensor.get_device: lambda tensor: 0,
    _Tensor.data_ptr: _device_address,
}


def _names_gpu(device: Any) -> bool:
    return isinstance(device, int) or torch.device(device).type == "cuda"


def _move(tensor: Any, to_gpu: bool, *conversions: Any, **keywords: Any) -> Any:
    """As between real devices, the result is a copy."""
    copy = keywords.pop("copy", False) or to_gpu != _is_on_gpu(tensor)
    moved = tensor.to("cpu", *conversions, copy=copy, **keywords)
    if to_gpu:
        _mark(moved)
    return moved


def _to(tensor: Any, *arguments: Any, **keywords: Any) -> Any:
    if arguments and isinstance(arguments[0], _Tensor):
        return _move(tensor, _is_on_gpu(arguments[0]), arguments[0].dtype, *arguments[1:], **keywords)
    device = keywords.pop("device", None)
    if arguments and not isinstance(arguments[0], torch.dtype):
        device, arguments = arguments[0], arguments[1:]
    if device is not None and not _names_gpu(device) and torch.device(device).type != "cpu":
        return tensor.to(device, *arguments, **keywords)
    return _move(tensor, _is_on_gpu(tensor) if device is None else _names_gpu(device), *arguments, **keywords)


_MOVES: dict[Any, Callable[..., Any]] = {
    _Tensor.to: _to,
    _Tensor.cuda: lambda tensor, device=None, *unused, **keywords: _move(tensor, True, **keywords),
    _Tensor.cpu: lambda tensor, **keywords: _move(tensor, False, **keywords),
    _Tensor.type_as: _to,
    _Tensor.pin_memory: lambda tensor, *unused: tensor,
    _Tensor.record_stream: lambda tensor, stream: None,
}


class _CudaOnCpu(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = dict(keywords or {})
        if function in _QUERIES and _is_on_gpu(arguments[0]):
            return _QUERIES[function](arguments[0])
        if function in _MOVES:
            return _MOVES[function](*arguments, **keywords)

        inputs = list(_tensors([arguments, *keywords.values()]))
        on_gpu = any(map(_is_on_gpu, inputs))
        device = keywords.get("device")
        if device is None and function in _device._device_constructors():
            device = _device.CURRENT_DEVICE  # the mode of set_default_device runs after this one
        if device is not None and function is not torch.device:
            on_gpu = _names_gpu(device)
            keywords["device"] = "cpu" if on_gpu else device
        if keywords.get("pin_memory"):
            keywords["pin_memory"] = False
        if function in _BACKWARD:
            _backward.on_gpu = on_gpu
        result = function(*arguments, **keywords)

        if isinstance(result, _Tensor) and any(result is each for each in inputs):
            return result if device is None else _move(result, on_gpu)  # an op in place leaves a tensor where it is
        if on_gpu:
            _mark(result)
        return result


class _AnyGenerator(type(torch.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch._C.Generator)


class _HostGenerator(torch.Generator, metaclass=_AnyGenerator):  # type: ignore[misc]
    def __new__(cls, device: Any = None) -> Any:
        return torch._C.Generator()


def _restore(storage: Any, location: str) -> Any:
    """For torch.load. None leaves any other location to PyTorch."""
    if not location.startswith("cuda"):
        return None
    setattr(storage, _MARK, True)
    return storage


def _enter_mode_in(owner: Any, name: str) -> None:
    method = getattr(owner, name)

    @functools.wraps(method)
    def in_mode(*arguments: Any) -> Any:
        with _CudaOnCpu():
            return method(*arguments)

    setattr(owner, name, in_mode)


def _adapt_custom_backward() -> None:
    """The mode is off while it handles `backward()`, and autograd makes gradients unseen."""
    node = torch.autograd.function.BackwardCFunction
    _enter_mode_in(node, "apply")
    apply = node.apply

    @functools.wraps(apply)
    def with_gradients_marked(context: Any, *gradients: Any) -> Any:
        if getattr(_backward, "on_gpu", False):
            _mark(gradients)
        return apply(context, *gradients)

    node.apply = with_gradients_marked
