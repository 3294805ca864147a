"""A transformers model's attention mask, held as options of `gpukit.attention`.

A model asks for its mask once, and hands it to each layer. Most never look inside, so the [queries, keys] matrix is
built only for one that does. That one sees just what it would with eager attention.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils
from transformers.utils import is_tracing, logging

MaskFunction = Callable[..., Tensor]  # of the indices of a sequence, a head, a query and a key

_BUILDING = "this model reads its attention mask itself, so gpukit builds the whole mask; it may use no gpukit kernel"
_logger = logging.get_logger("transformers.gpukit")


@dataclass(eq=False, repr=False)
class LazyMask:
    """Poses as a tensor of [batch, 1, queries, keys] that holds 0 where a key takes part, and else the lowest float."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    mask: Tensor | None = None  # bool. For padding it has one row
    causal: bool = False
    window: int | None = None
    kv_len: Tensor | None = None
    offsets: Tensor | None = None  # of the sequences that are packed into the batch's rows, taken as one long row
    built: Tensor | None = None  # the tensor itself, once the model has asked for it

    ndim = 4

    def options(self, may_pack: bool) -> dict[str, Any]:
        """For `gpukit.attention`. With `cu_seqlens_q` among them, the operands must be packed."""
        if self.built is not None:  # the model may have changed it in place
            return {"bias": self.built}
        options = {"causal": self.causal, "window": self.window, "kv_len": self.kv_len}
        if self.offsets is None:
            return options | {"mask": self.mask}
        if may_pack:
            return options | {"cu_seqlens_q": self.offsets, "cu_seqlens_kv": self.offsets}
        return options | {"mask": self._in_one_sequence()}

    def _in_one_sequence(self) -> Tensor:
        batch, _, queries, _ = self.shape
        rows = torch.arange(batch * queries, device=self.device).view(batch, 1, queries, 1)
        sequences = torch.searchsorted(self.offsets, rows, right=True)
        return sequences == sequences.mT

    def tensor(self) -> Tensor:
        if self.built is None:
            if not torch.compiler.is_compiling():
                _logger.warning_once(_BUILDING)
            lowest = torch.full(self.shape, torch.finfo(self.dtype).min, dtype=self.dtype, device=self.device)
            self.built = lowest.masked_fill_(self._visible(), 0)
        return self.built

    def _visible(self) -> Tensor:
        _, _, queries, keys = self.shape
        used = keys if self.kv_len is None else self.kv_len
        newest = torch.arange(-queries, 0, device=self.device)[:, None] + used
        age = newest - torch.arange(keys, device=self.device)
        visible = age >= 0 if self.causal else torch.ones_like(age, dtype=torch.bool)
        if self.window is not None:
            visible = visible & (age.abs() < self.window)
        mask = self.mask if self.offsets is None else self._in_one_sequence()
        return visible if mask is None else visible & mask

    def to(self, *arguments: Any, **keywords: Any) -> "LazyMask | Tensor":
        """A model that is spread over several GPUs moves each layer's arguments."""
        moved = torch.empty(0, dtype=self.dtype, device=self.device).to(*arguments, **keywords)
        if moved.dtype != self.dtype:
            return self.tensor().to(*arguments, **keywords)
        tensors = {name: part.to(moved.device) for name, part in vars(self).items() if isinstance(part, Tensor)}
        return replace(self, device=moved.device, **tensors)

    def dim(self) -> int:
        return self.ndim

    def __getitem__(self, index: Any) -> "LazyMask | Tensor":
        """Some models drop all but their last queries on the way, which leaves the options as they are."""
        if not _takes_last_queries(index) or self.built is not None or self.offsets is not None:
            return self.tensor()[index]
        batch, _, queries, keys = self.shape
        shape = torch.Size([batch, 1, min(-index[2].start, queries), keys])
        return replace(self, shape=shape, mask=None if self.mask is None else self.mask[index])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"an attention mask has no attribute '{name}'")
        return getattr(self.tensor(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        arguments, keywords = tree_map_only(cls, cls.tensor, (arguments, keywords or {}))
        return function(*arguments, **keywords)


def _takes_last_queries(index: Any) -> bool:
    """Whether it is `[:, :, -n:, :]`."""
    if not (isinstance(index, tuple) and len(index) == 4 and all(isinstance(part, slice) for part in index)):
        return False
    start = index[2].start
    return start is not None and start < 0 and index == (slice(None), slice(None), slice(start, None), slice(None))


def _on_the_tensor(name: str) -> Callable[..., Any]:
    return lambda self, *others: getattr(self.tensor(), name)(*others)


# Python looks an operator up on the class, and never asks `__getattr__`.
for _name in ("add", "radd", "sub", "rsub", "mul", "rmul", "neg", "eq", "ne", "lt", "le", "gt", "ge", "setitem"):
    setattr(LazyMask, f"__{_name}__", _on_the_tensor(f"__{_name}__"))


def lazy_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = masking_utils.causal_mask_function,
    attention_mask: Tensor | LazyMask | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **hints: Any,
) -> LazyMask | None:
    """What `AttentionMaskInterface` calls. The offsets are the positions of the first query and the first key."""
    if isinstance(attention_mask, LazyMask):  # `generate` makes a static cache's ahead, and the model then asks again
        return attention_mask
    lazy = LazyMask(torch.Size([batch_size, 1, q_length, kv_length]), dtype, torch.device(device))
    sequences = _packed_sequences(mask_function)
    limits = _limits(mask_function, sequences is not None, hints)
    used = q_offset - kv_offset + q_length  # the keys up to the last query's own
    if limits is None or not _can_align(*limits, used, kv_length):
        hints |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False, "device": device}
        sizes = (batch_size, q_length, kv_length, q_offset, kv_offset)
        lazy.mask = masking_utils.sdpa_mask(*sizes, mask_function, attention_mask, **hints)
        return lazy

    lazy.causal, lazy.window = limits
    lazy.mask = _padding(attention_mask, kv_length, kv_offset)
    if lazy.causal and isinstance(used, Tensor):
        lazy.kv_len = used
    elif lazy.causal and used != kv_length:  # a tensor, so that a compiled step does not depend on its value
        lazy.kv_len = torch.full((), used, device=device)
    if sequences is not None:
        lazy.offsets = _offsets(sequences)
    hides_nothing = not lazy.causal and lazy.window is None and lazy.mask is None and sequences is None
    return None if hides_nothing and hints.get("allow_is_bidirectional_skip") else lazy


def _limits(function: MaskFunction, is_packed: bool, hints: dict[str, Any]) -> tuple[bool, int | None] | None:
    """`causal` and `window`, if they say all that the function does within a sequence.

    `torch.compile` cannot look into a closure. But transformers allows a mask to be skipped only if it has no overlay.
    """
    if function is masking_utils.causal_mask_function:
        return True, None
    if function is masking_utils.bidirectional_mask_function:
        return False, None
    may_skip = hints.get("allow_is_causal_skip") or hints.get("allow_is_bidirectional_skip")
    if hints.get("use_vmap") or not (may_skip or is_packed):
        return None
    causal = "allow_is_bidirectional_skip" not in hints
    size = hints.get("local_size")
    if size is None:
        return (causal, None) if is_packed else None
    if size == getattr(hints.get("config"), "attention_chunk_size", None):
        return None
    return causal, size if causal else size + 1  # a bidirectional one counts the keys on each side


def _can_align(causal: bool, window: int | None, used: int | Tensor, keys: int) -> bool:
    """gpukit's limits count back from `kv_len`, which also hides the keys after it."""
    if causal:
        return isinstance(used, Tensor) or 0 <= used <= keys  # a static cache has room for its queries' keys
    return window is None or (not isinstance(used, Tensor) and used == keys)


def _padding(attention_mask: Tensor | None, kv_length: int, kv_offset: int) -> Tensor | None:
    """The keys that are no padding, as [batch, 1, 1, keys]. None if the host may look, and finds that all are."""
    if attention_mask is None or (not is_tracing(attention_mask) and _is_full(attention_mask, kv_length + kv_offset)):
        return None
    padded = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    return padded[:, None, None, kv_offset : kv_offset + kv_length].bool().contiguous()


def _is_full(attention_mask: Tensor, length: int) -> bool:
    return attention_mask.shape[-1] >= length and bool(attention_mask.all())


def _packed_sequences(function: MaskFunction) -> Tensor | None:
    """Each token's sequence, as [batch, seq], if the function keeps packed sequences apart and has no other overlay."""
    if torch.compiler.is_compiling() or _maker(function) != "and_masks":
        return None
    parts = inspect.getclosurevars(function).nonlocals["mask_functions"]
    if [*map(_maker, parts)] != ["remap_positions_for_packed_sequence", "packed_sequence_mask_function"]:
        return None
    sequences = inspect.getclosurevars(parts[1]).nonlocals["packed_sequence_mask"]
    return None if is_tracing(sequences) else sequences  # the number of offsets would depend on the data


def _maker(function: MaskFunction) -> str:
    """The name of the function that returned this one."""
    return getattr(function, "__qualname__", "").partition(".")[0]


def _offsets(sequences: Tensor) -> Tensor:
    """Each row of the batch starts a sequence too."""
    starts = sequences.diff(prepend=sequences[:, :1] - 1).flatten()
    return torch.cat([starts, starts.new_ones(1)]).nonzero().flatten()
