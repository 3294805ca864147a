"""What a faulty kernel would write into one tile of its output, worked out in NumPy."""

import math
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np

from gpukit.dtypes import F32
from gpukit.errors import UnsupportedError
from gpukit.ops.attention.problem import Attention
from gpukit.ops.attention.reference_inputs import unpacked
from gpukit.ops.contract.kernels.activations import ACTIVATIONS
from gpukit.ops.contract.problems.common import Contracting
from gpukit.ops.contract.problems.fused import FusedContracting
from gpukit.ops.softmax.problem import Softmax

DEPTH = 16  # terms in a tile of a sum: what one tensor-core instruction takes


def _span(rng, extent, length):
    """A run of that length, anywhere on a multiple of it."""
    start = int(rng.integers(max(extent // length, 1))) * length
    return slice(start, min(start + length, extent))


def picks_a_term(problem):
    return isinstance(problem, Contracting) and problem.contraction().semiring.name not in ("sum-prod", "log")


def output_tile(problem, rng):
    """The least that a warp owns. Where one term decides a result, it takes a block's results to show a lost tile."""
    shape = problem.reference_space().shape
    if isinstance(problem, Attention) and problem.packed:  # the end of the longest sequence
        end = problem.cu_seqlens_q[np.diff(problem.cu_seqlens_q).argmax() + 1]
        return slice(end - 16, end), _span(rng, problem.heads, 1)
    if isinstance(problem, Attention):
        lengths = (1, 1, 16) if problem.seq > 1 else (1, problem.heads // (problem.kv_heads or problem.heads), 1)
    elif isinstance(problem, Softmax):
        lengths = (1,)
    elif picks_a_term(problem):
        lengths = (128, 128) if len(shape) > 1 else shape
    else:
        lengths = (16, 16)
    lengths = (1,) * (len(shape) - len(lengths)) + lengths[-len(shape) :]
    box = [_span(rng, extent, length) for extent, length in zip(shape, lengths, strict=True)]
    if problem.op == "conv2d":  # away from the padding, so that every tap counts
        box[1] = slice(shape[1] // 2, shape[1] // 2 + 1)
        box[2] = slice(max(shape[2] // 2 - 8, 0), min(shape[2] // 2 + 8, shape[2]))
    if isinstance(problem, Softmax) and problem.causal:  # a row that is long enough to have tiles
        box[-1] = _span(rng, shape[-1] // 2, 1)
        box[-1] = slice(shape[-1] - box[-1].stop, shape[-1] - box[-1].start)
    return tuple(box)


@contextmanager
def _changed(array, index, change):
    kept = array[index].copy()
    array[index] = change(kept.astype(np.float64))
    yield
    array[index] = kept


def _values(problem, inputs, box):
    with np.errstate(all="ignore"):
        return next(iter(problem.reference(inputs, box).values())).values.astype(np.float64)


def as_tf32(array):
    if array.dtype != np.float32:
        return array
    return ((array.view(np.uint32) + 0x1000) & 0xFFFF_E000).view(np.float32)


def _contraction_tiles(problem, inputs, box, rng):
    contraction = problem.contraction()
    loops, name = contraction.loops, problem.inputs[1]
    longest = max(loops.contracted, key=loops.extents.get)
    runs = {axis: _span(rng, loops.extents[axis], DEPTH if axis == longest else 1) for axis in loops.contracted}
    index = tuple(runs.get(each.alone, slice(None)) for each in loops.indices[name])
    operand = problem.engine_inputs(inputs)[name]
    changes = {"a tile lost": lambda tile: contraction.semiring.zero_of(contraction.working)}
    if not picks_a_term(problem):  # a term that is picked twice is picked once
        is_log = contraction.semiring.name == "log"
        changes["a tile doubled"] = (lambda tile: tile + math.log(2)) if is_log else (lambda tile: 2 * tile)
    for fault, change in changes.items():
        with _changed(operand, index, change):
            values = _values(problem, inputs, box)
        yield fault, values


def _epilogue_faults(problem, inputs, box, rng):
    if problem.bias:
        bias = inputs["bias"]
        for fault, wrong in {"lost": 0 * bias, "2% off": 1.02 * bias, "shifted": np.roll(bias, 1)}.items():
            yield f"the bias {fault}", _values(problem, inputs | {"bias": wrong}, box)
    for name in {"scale_a", "scale_b"} & inputs.keys():
        scale = inputs[name]
        for fault, wrong in {"2% off": 1.02 * scale, "shifted": np.roll(scale, 1)}.items():
            yield f"{name} {fault}", _values(problem, inputs | {name: wrong}, box)
    for other in {None, *ACTIVATIONS} - {problem.activation}:
        with suppress(UnsupportedError):
            yield f"the activation {other}", _values(replace(problem, activation=other), inputs, box)


def _attention_faults(problem, inputs, box, rng):
    """Packed and paged sequences are first laid out plainly."""
    if problem.packed:
        entry = int(np.searchsorted(problem.cu_seqlens_q, box[0].stop)) - 1
        first = problem.cu_seqlens_q[entry]
        own_box = slice(0, 1), box[1], slice(box[0].start - first, box[0].stop - first)
        for fault, values in _attention_faults(*unpacked(problem, inputs, entry), own_box, rng):
            yield fault, values[0].swapaxes(0, 1)
        return
    if problem.page_size:
        pages = {name: inputs[name][inputs["page_table"]].swapaxes(1, 2) for name in "kv"}
        inputs = inputs | {name: own.reshape(*own.shape[:2], -1, own.shape[-1]) for name, own in pages.items()}
        del inputs["page_table"]
        problem = replace(problem, page_size=None, pages=None)
    yield from _attention_tiles(problem, inputs, box, rng)
    if problem.softcap:
        yield "the cap lost", _values(replace(problem, softcap=None), inputs, box)
    for name in {"bias", "alibi", "sinks"} & inputs.keys():
        yield f"{name} lost", _values(problem, {key: own for key, own in inputs.items() if key != name}, box)
        yield f"{name} in the wrong base", _values(problem, inputs | {name: inputs[name] * math.log(2)}, box)


def _keys_of_a_tile(problem, inputs, box, rng):
    """Among the keys that all of the tile's queries see. Padding hides at most the second half."""
    length = np.broadcast_to(inputs.get("kv_len", problem.keys), problem.batch)[box[0].start]
    diagonal = box[2].start + length - problem.seq
    stop = diagonal + 1 if problem.causal or problem.window else length // 2
    reach = 8 * DEPTH if problem.alibi else problem.window  # farther keys weigh nothing
    first = max(stop + 16 - reach, 0) if reach else 0
    keys = _span(rng, stop - first, DEPTH)
    return slice(first + keys.start, first + keys.stop)


def _attention_tiles(problem, inputs, box, rng):
    keys = _keys_of_a_tile(problem, inputs, box, rng)
    with _changed(inputs["v"], np.s_[:, :, keys], lambda tile: rng.standard_normal(tile.shape)):
        values = _values(problem, inputs, box)
    yield "a tile of V from the wrong place", values
    for fault, factor in {"a tile of P V lost": 0, "a tile of P V doubled": 2}.items():
        with _changed(inputs["v"], np.s_[:, :, keys], lambda tile, factor=factor: factor * tile):
            values = _values(problem, inputs, box)
        yield fault, values
    with _changed(inputs["k"], np.s_[:, :, keys, _span(rng, problem.head_dim, DEPTH)], lambda tile: 0):
        values = _values(problem, inputs, box)
    yield "a tile of Q K^T lost", values
    mask = np.ones(problem.keys, bool)
    mask[keys] = False
    yield "a tile of keys skipped", _values(problem, inputs | {"mask": inputs.get("mask", True) & mask}, box)


def _softmax_tiles(problem, inputs, box, rng):
    """A tile is a vector of four for each lane of a warp, in the half of the row that nothing hides."""
    right = _values(problem, inputs, box)
    share = right[..., _span(rng, problem.cols // 2, min(128, problem.cols // 2))].sum(axis=-1, keepdims=True)
    yield "a tile lost", right / (1 - share)
    yield "a tile doubled", right / (1 + share)


def mutants(problem, inputs, box, rng):
    """Each fault's name, and the values that it leaves in `box` of the main output."""
    right = _values(problem, inputs, box)
    yield "zeros", np.zeros_like(right)
    is_float = list(problem.layouts().values())[-1 if problem.op == "matmul" else 0].dtype.is_float
    if is_float:
        yield "the output 2% too large", right * 1.02
        yield "the output 2% too small", right * 0.98
    for name in {"scale", "alpha"} & problem.options().keys() if is_float else ():
        value = getattr(problem, name) or problem.head_dim**-0.5
        yield f"{name} 2% off", _values(replace(problem, **{name: value * 1.02}), inputs, box)
    if problem.dtype is F32 and getattr(problem, "precision", "full") == "full":
        yield "tf32", _values(problem, {name: as_tf32(array) for name, array in inputs.items()}, box)
    tiles = {
        Contracting: _contraction_tiles,
        FusedContracting: _epilogue_faults,
        Attention: _attention_faults,
        Softmax: _softmax_tiles,
    }
    for kind, faults in tiles.items():
        if isinstance(problem, kind):
            yield from faults(problem, inputs, box, rng)
