"""The options and inputs that attention's forward and backward passes share, and their checks."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from gpukit.dtypes import F16, F32, FLOATS, I32, Array, DType, dtype_of
from gpukit.errors import InputError
from gpukit.layouts import Layout, Layouts, Placeholder
from gpukit.ops.attention.config import AttentionTask
from gpukit.ops.attention.kernels.spec import Limits
from gpukit.ops.masks import ALIGNMENT, MASK, check_mask, made_up_mask
from gpukit.ops.options import COUNTS, DTYPE, FLAG, REAL, SIZE, option
from gpukit.ops.problem import (
    Arrays,
    ConfigT,
    Operand,
    Problem,
    Shapes,
    check_broadcasts,
    check_rank,
    check_scalar,
    halved,
    require,
)
from gpukit.sizes import smaller
from gpukit.targets import Target

LONGEST = 2**29  # positions and their differences are 32-bit
OFFSETS = {"cu_seqlens_q": "q", "cu_seqlens_kv": "k"}  # and the operand whose rows each divides
_AXES = {
    "q": ("batch", "heads", "seq", "head_dim"),
    "k": ("batch", "kv_heads", "seq_kv", "head_dim"),
    "v": ("batch", "kv_heads", "seq_kv", "v_head_dim"),
}
_BY_QUERY = ("q", "o", "lse", "do", "dq", "dlse")  # the operands that are packed when q is
_BY_KEY = ("k", "v", "dk", "dv")


def integers(values: tuple[int, ...]) -> Operand:
    return Operand(Layout.dense(I32, [len(values)]), make=lambda _: np.array(values, np.int32))


def check_integer(name: str, array: Array) -> None:
    if array.size and not dtype_of(array).is_integer:
        raise InputError(f"{name} is {dtype_of(array)}, and must be integer")


@dataclass(frozen=True)
class AttentionProblem(Problem[ConfigT]):
    """Packed sequences lie one after another, so `seq` and `seq_kv` then count the rows of them all."""

    dtypes = FLOATS
    side_inputs = ("mask", "kv_len", "bias", "alibi", "sinks", *OFFSETS)
    host_counts = "kv_len"

    dtype: DType = option(F16, DTYPE, "f16 or bf16; or, unfused, f32 or f64.")
    batch: int = option(1, SIZE, "Sequences.")
    heads: int = option(2, SIZE, "Query heads.")
    kv_heads: int | None = option(None, SIZE, "Key and value heads; divides --heads.  [default: --heads]")
    seq: int = option(256, SIZE, "Queries.")
    seq_kv: int | None = option(None, SIZE, "Keys.  [default: --seq]")
    head_dim: int = option(64, SIZE, "Fused if it is a multiple of 8, up to 256.")
    v_head_dim: int | None = option(None, SIZE, "Of v and the output.  [default: --head-dim]")
    scale: float | None = option(None, REAL, "Multiplies the scores.  [default: 1/sqrt(head dim)]")
    softcap: float | None = option(None, REAL, "Turn each score into X * tanh(score / X).")
    bias: bool = option(False, FLAG, "Make up a bias to add to each head's scores, where no file gives one.")
    alibi: bool = option(False, FLAG, "Subtract ALiBi's usual slopes times the distance, where no file gives slopes.")
    sinks: bool = option(False, FLAG, "Make up a sink logit for each head, where no file gives them.")
    causal: bool = option(False, FLAG, "Query i sees key j when j <= i + keys - queries.")
    causal_align: str = option("bottom-right", ALIGNMENT, "With top-left, when j <= i.")
    window: int | None = option(None, SIZE, "Keep the keys under N away from the query; with --causal, the N newest.")
    mask: str = option("none", MASK, "Make up a mask, where no file gives one.")
    kv_len: tuple[int, ...] | None = option(None, COUNTS, "Keys in use: one count, or one per sequence.")
    cu_seqlens_q: tuple[int, ...] | None = option(None, COUNTS, "Pack the queries: 0, then where each sequence ends.")
    cu_seqlens_kv: tuple[int, ...] | None = option(None, COUNTS, "Likewise for the keys.")
    packed: bool = False  # whether q is [total, heads, dim]

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.head_dim == 0 or self.v_dim == 0:
            raise InputError(f"{'v_head_dim' if self.head_dim else 'head_dim'} must be at least 1, not 0")
        check_scalar("scale", self.score_scale, self.dtype)
        if self.softcap is not None:
            if self.softcap <= 0:
                raise InputError(f"softcap must be above 0, not {self.softcap:g}; leave it out for no cap")
            check_scalar("softcap", self.softcap, self.dtype)
            check_scalar("scale / softcap", self.score_scale / self.softcap, self.dtype)
        if self.heads and (not self.key_heads or self.heads % self.key_heads):
            mistake = f"kv_heads is {self.key_heads}, which does not divide heads, {self.heads}"
            axes = "[total, heads, dim]" if self.packed else "[batch, heads, seq, dim]"
            raise InputError(f"{mistake}; q, k and v are read as {axes}")
        if not self.causal and self.causal_align != "bottom-right":
            raise InputError("causal_align needs causal")
        for name in ("kv_len", *OFFSETS):
            if (counts := getattr(self, name)) is not None:
                self.view(name, np.array(counts))

    @property
    def key_heads(self) -> int:
        return self.heads if self.kv_heads is None else self.kv_heads

    @property
    def keys(self) -> int:
        return self.seq if self.seq_kv is None else self.seq_kv

    @property
    def v_dim(self) -> int:
        return self.head_dim if self.v_head_dim is None else self.v_head_dim

    @property
    def score_scale(self) -> float:
        return 1 / math.sqrt(self.head_dim) if self.scale is None else self.scale

    @property
    def group(self) -> int:
        """Query heads per key head."""
        return self.heads // max(self.key_heads, 1)

    @property
    def packs_keys(self) -> bool:
        return self.packed

    @property
    def scores_shape(self) -> tuple[int, ...]:
        return self.batch, self.heads, self.seq, self.keys

    @property
    def queries_shape(self) -> tuple[int, ...]:
        """That of q and o, less the last axis."""
        return (self.seq, self.heads) if self.packed else (self.batch, self.heads, self.seq)

    @property
    def keys_shape(self) -> tuple[int, ...]:
        return (self.keys, self.key_heads) if self.packs_keys else (self.batch, self.key_heads, self.keys)

    @classmethod
    def create(cls, given: Mapping[str, Any], arrays: Arrays) -> Self:
        checked = {name: cls._checked_option(name, value) for name, value in given.items() if value is not None}
        chosen = {name for name, value in checked.items() if value is not False}
        if given.get("mask") == "none":
            chosen.remove("mask")
        for name in chosen & arrays.keys() & {"kv_len", *OFFSETS}:
            raise InputError(f"{name} is given both as an option and as an input")
        cls._check_layout(chosen | arrays.keys(), {name: array.shape for name, array in arrays.items()})
        return super().create(given, arrays)

    @classmethod
    def _check_layout(cls, present: set[str], shapes: Shapes) -> None:
        """`present` names the inputs and the options that were given."""
        is_paged = not present.isdisjoint({"page_table", "page_size"})
        packs_queries, packs_keys = (name in present for name in OFFSETS)
        if packs_keys != packs_queries and not is_paged:
            raise InputError("cu_seqlens_q and cu_seqlens_kv go together; for self-attention, give both the same")
        for name in present & {"mask", "bias"} if packs_queries else ():
            raise InputError(f"{name} cannot go with cu_seqlens_q, since packed scores have no shape to broadcast to")
        for name in filter(shapes.__contains__, _AXES):
            if is_paged and name != "q":
                check_rank(f"{name} (pages, kv_heads, page_size, dim)", shapes[name], 4, 4)
            elif packs_queries:
                check_rank(f"packed {name} (total, heads, dim)", shapes[name], 3, 3)
            else:
                check_rank(f"{name} (batch, heads, seq, dim)", shapes[name], 4, 4)
        for name in filter(shapes.__contains__, OFFSETS):
            if len(shapes[name]) != 1 or not shapes[name][0]:
                raise InputError(f"{name} has shape {list(shapes[name])}, and needs 0 and then each sequence's end")

    @classmethod
    def settled_by(cls, shapes: Shapes, given: Mapping[str, Any]) -> dict[str, Any]:
        settled: dict[str, Any] = {}
        for name in filter(shapes.__contains__, _AXES):
            _, heads, rows, dim = _AXES[name]
            axes = (rows, heads, dim) if len(shapes[name]) == 3 else _AXES[name]
            settled = dict(zip(axes, shapes[name], strict=True)) | settled
        for name, operand in OFFSETS.items():
            if name in given:
                settled = {"batch": len(given[name]) - 1, _AXES[operand][2]: given[name][-1]} | settled
            elif name in shapes:
                settled = {"batch": shapes[name][0] - 1} | settled
        if "cu_seqlens_q" in shapes or "cu_seqlens_q" in given:
            settled["packed"] = True
        settled |= {name: True for name in ("bias", "alibi", "sinks") if name in shapes}
        if "heads" not in given and "kv_heads" in settled:
            settled.setdefault("heads", settled["kv_heads"])
        if "head_dim" not in given and "v_head_dim" in settled:
            settled.setdefault("head_dim", settled["v_head_dim"])
        return settled

    def view(self, name: str, array: Array) -> Array:
        checks: dict[str, Callable[[str, Array], None]] = {
            "mask": self._check_mask,
            "kv_len": self._check_lengths,
            **dict.fromkeys(OFFSETS, self._check_offsets),
            **dict.fromkeys(("bias", "alibi", "sinks"), self._check_floats),
        }
        if name not in checks:
            return super().view(name, array)
        checks[name](name, array)
        return array

    def _check_mask(self, name: str, mask: Array) -> None:
        check_mask(mask, self.scores_shape, takes_bias=True)

    def _check_floats(self, name: str, array: Array) -> None:
        if (dtype := dtype_of(array)) not in FLOATS:
            advice = "; pass an array that only hides keys as the mask" if name == "bias" else ""
            raise InputError(f"{name} is {dtype}, and must be {', '.join(map(str, FLOATS))}{advice}")
        check_broadcasts(name, array.shape, self._broadcast_shapes[name])

    def _check_lengths(self, name: str, lengths: Array) -> None:
        check_integer(name, lengths)
        if lengths.shape not in ((), (1,), (self.batch,)):
            raise InputError(f"kv_len has shape {list(lengths.shape)}, and needs one count for each of {self.batch}")
        if isinstance(lengths, Placeholder):  # the kernels clamp what they read
            return
        if (outside := lengths[(lengths < 0) | (lengths > self.keys)]).size:
            raise InputError(f"kv_len holds {outside[0]}, outside 0 to seq_kv = {self.keys}")

    def _check_offsets(self, name: str, offsets: Array) -> None:
        check_integer(name, offsets)
        if offsets.shape != (self.batch + 1,):
            raise InputError(f"{name} has {offsets.size} offsets, and {self.batch} sequences need {self.batch + 1}")
        if isinstance(offsets, Placeholder):  # the kernels clamp what they read
            return
        rows = self.seq if OFFSETS[name] == "q" else self.keys
        if (offsets[0], offsets[-1]) != (0, rows):
            runs = f"{name} runs from {offsets[0]} to {offsets[-1]}"
            raise InputError(f"{runs}, and must run from 0 to the {rows} rows of {OFFSETS[name]}")
        for at in np.flatnonzero(offsets[1:] < offsets[:-1]):
            raise InputError(f"{name} falls from {offsets[at]} to {offsets[at + 1]}; it holds offsets, not lengths")

    @property
    def _broadcast_shapes(self) -> dict[str, tuple[int, ...]]:
        per_head = {"alibi": (self.batch, self.heads), "sinks": (self.heads,)}
        return {"mask": self.scores_shape, "bias": self.scores_shape, "kv_len": (self.batch,), **per_head}

    def offsets(self, name: str) -> tuple[int, ...]:
        """Those of the option. Where an array gives them they are not known, and equal lengths stand in."""
        rows = self.seq if OFFSETS[name] == "q" else self.keys
        return getattr(self, name) or tuple(rows * entry // max(self.batch, 1) for entry in range(self.batch + 1))

    def input_operands(self) -> dict[str, Operand]:
        """q, k and v, and the side inputs that the options make up."""

        def slopes(_: "np.random.Generator") -> Array:
            return np.exp2(-8 * np.arange(1, self.heads + 1) / self.heads)

        def logits(rng: "np.random.Generator") -> Array:
            return rng.standard_normal(self.heads) + math.log(self.keys + 1)  # to weigh about as much as the keys

        operands = {
            "q": Operand(Layout.dense(self.dtype, (*self.queries_shape, self.head_dim))),
            "k": Operand(Layout.dense(self.dtype, (*self.keys_shape, self.head_dim))),
            "v": Operand(Layout.dense(self.dtype, (*self.keys_shape, self.v_dim))),
        }
        operands |= made_up_mask(self.mask, (self.batch, 1, self.seq, self.keys), (self.batch, 1, 1, self.keys))
        if self.kv_len is not None:
            operands["kv_len"] = integers(self.kv_len)
        if self.bias:
            operands["bias"] = Operand(Layout.dense(self.dtype, (1, *self.scores_shape[1:])))
        if self.alibi:
            operands["alibi"] = Operand(Layout.dense(F32, [self.heads]), make=slopes)
        if self.sinks:
            operands["sinks"] = Operand(Layout.dense(F32, [self.heads]), make=logits)
        for name in list(OFFSETS)[: self.packed + self.packs_keys]:
            operands[name] = integers(self.offsets(name))
        return operands

    def task(self, layouts: Layouts, target: Target) -> AttentionTask:
        require(self.seq <= LONGEST and self.keys <= LONGEST, "at most 2^29 queries and keys")
        shapes = self._broadcast_shapes
        packed = _BY_QUERY * self.packed + _BY_KEY * self.packs_keys
        seen = {name: own.broadcast(shapes[name]) if name in shapes else own for name, own in layouts.items()}
        seen |= {name: _as_one_sequence(layouts[name]) for name in packed if name in layouts}
        limits = Limits(self.causal, self.causal_align == "top-left", self.window is not None)
        window = smaller(self.window or 0, 2 * LONGEST)
        return AttentionTask(seen, self.batch, self.keys, self.score_scale, self.softcap, limits, window, target)

    def _lengths(self) -> list[tuple[int, int]]:
        """Each sequence's queries and keys in use, as far as the options tell. One pair may stand for them all."""

        def packed(name: str) -> list[int]:
            return [stop - start for start, stop in itertools.pairwise(self.offsets(name))]

        queries = packed("cu_seqlens_q") if self.packed else [self.seq]
        room = packed("cu_seqlens_kv") if self.packs_keys else [self.keys]
        keys = np.minimum(room, self.kv_len or room)
        return [(int(own), int(seen)) for own, seen in np.broadcast(queries, keys)]

    def _reach(self, queries: int, keys: int) -> tuple[int, int]:
        """Query i sees the keys from i plus the first of these, up to i plus the second."""
        diagonal = 0 if self.causal_align == "top-left" else keys - queries
        window = self.window or queries + keys
        return diagonal + 1 - window, diagonal + (1 if self.causal else window)

    def visible_scores(self) -> int:
        """Those inside the causal, window and length limits."""

        def below(shift: int, queries: int, keys: int) -> int:
            """Over every query i, the keys below i + shift."""
            areas = [math.comb(max(end, 0), 2) for end in (shift + queries, shift)]
            past = [math.comb(max(end - keys, 0), 2) for end in (shift + queries, shift)]
            return areas[0] - areas[1] - past[0] + past[1]

        lengths = self._lengths()
        seen = 0
        for own in lengths:
            start, end = self._reach(*own)
            seen += below(end, *own) - below(start, *own)
        return self.heads * seen * self.batch // max(len(lengths), 1)

    def read_shares(self) -> dict[str, float]:
        """The keys that some query sees, and the part of the bias that goes with them."""
        lengths = self._lengths()
        seen = 0
        for queries, keys in lengths:
            start, end = self._reach(queries, keys)
            seen += max(min(queries - 1 + end, keys) - max(start, 0), 0) if queries else 0
        share = seen * self.batch * self.key_heads / max(len(lengths) * math.prod(self.keys_shape), 1)
        return {"k": share, "v": share, "bias": self.visible_scores() / max(math.prod(self.scores_shape), 1)}

    def smaller(self) -> Iterator[Self]:
        if self.batch > 2:
            yield self._with_sequences(2, self.seq, self.keys)
        if self.key_heads > 2 or self.group > 2:
            yield replace(self, heads=min(self.key_heads, 2) * min(self.group, 2), kv_heads=min(self.key_heads, 2))
        seq = halved(self.seq)
        keys = halved(self.keys)
        for sizes in dict.fromkeys([(seq, keys), (self.seq, keys), (seq, self.keys)]):
            if sizes != (self.seq, self.keys):
                yield self._with_sequences(self.batch, *sizes)

    def _with_sequences(self, batch: int, seq: int, keys: int) -> Self:
        """The first `batch` sequences, with their lengths shrunk as `seq` and `seq_kv` are."""

        def shrunk(counts: tuple[int, ...], size: int, before: int) -> tuple[int, ...]:
            return tuple(count * size // max(before, 1) for count in counts)

        changes: dict[str, Any] = {"batch": batch, "seq": seq, "seq_kv": keys}
        for name, size, before in (("cu_seqlens_q", "seq", self.seq), ("cu_seqlens_kv", "seq_kv", self.keys)):
            if offsets := getattr(self, name):
                changes[name] = shrunk(offsets[: batch + 1], changes[size], before)
                changes[size] = changes[name][-1]
        if self.kv_len:
            lengths = shrunk(self.kv_len[:batch], keys, self.keys)
            changes["kv_len"] = tuple(min(length, changes["seq_kv"]) for length in lengths)
        if self.window:
            changes["window"] = max(1, self.window * keys // max(self.keys, 1))
        return replace(self, **changes)


def _as_one_sequence(packed: Layout) -> Layout:
    """[total, heads, ...] as [1, heads, total, ...]."""
    by_head = packed.permuted((1, 0, *range(2, packed.rank)))
    return by_head.broadcast((1, *by_head.shape))
