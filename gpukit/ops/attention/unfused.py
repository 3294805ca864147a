"""Attention as separate kernels: transpose K, contract, mask and softmax, contract.

It shows what fusion buys, and takes any float type and head dim. The scores are made a chunk at a time.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

from gpukit.dtypes import F16, I64, UNSIGNED, DType
from gpukit.layouts import Layout, Layouts
from gpukit.ops.attention.visibility import Limits
from gpukit.ops.attention.work import Parameters
from gpukit.ops.contract.choice import configure_contraction
from gpukit.ops.contract.config import ContractConfig
from gpukit.ops.contract.contraction import Contraction, bind
from gpukit.ops.contract.nest import Nest
from gpukit.ops.contract.planner import plan_contraction
from gpukit.ops.contract.semirings import SUM_PROD
from gpukit.ops.contract.spec import parse_spec
from gpukit.ops.permute.planner import CopyConfig, configure_copy, plan_copy
from gpukit.ops.softmax.planner import SoftmaxConfig, configure_softmax, plan_softmax
from gpukit.plan import AddressOf, Argument, Plan
from gpukit.ptx.builder import Built, Kernel
from gpukit.ptx.values import maximum, minimum
from gpukit.sizes import fixed, round_up
from gpukit.targets import Target
from gpukit.tiles.indexing import Divisor

CHUNK_SCORES = 2**26
_THREADS = 128
_F16_GAIN = 2.0**14  # on the probabilities, which in a long row would be subnormal


@dataclass(frozen=True)
class Steps:
    """The Config of each kernel, for a whole chunk. A last, smaller chunk is planned afresh."""

    chunk_scores: int
    transpose: CopyConfig
    scores: ContractConfig
    softmax: SoftmaxConfig
    output: ContractConfig


@cache
def _blank(target: Target, name: str, dtype: DType, limits: Limits, kv_len: DType | None, filler: float) -> Built:
    """Overwrites what lies outside the limits. A block takes one row, in which each key has `width` elements."""
    k = Kernel(name, target, _THREADS, f"Sets what is hidden to {filler}.", "the rows")
    given = Parameters(k, limits, kv_len)
    batch, within = given.divisor("rows_per_batch", "over all heads").divide(k.block)
    band, width = given.band(batch + given.size("first_batch")), given.value("width", I64)
    query = given.divisor("queries", "in this chunk").divide(within)[1] + given.size("first_query")
    row, own = k.output("x", dtype) + k.block.to(I64) * given.value("x_row_stride", I64), k.thread.to(I64)
    hidden = [(maximum(band.end(query), 0).to(I64) * width + own, given.size("seq_kv").to(I64) * width)]
    if (start := band.start(query)) is not None:
        hidden.append((own, minimum(start, band.end(query)).to(I64) * width))
    for first, stop in hidden:
        with k.loop(first, stop, _THREADS) as at:
            row[at] = filler
    return k.finish()


def _padded(dtype: DType, shape: Sequence[int]) -> Layout:
    """With rows that start on vectors."""
    return replace(Layout.dense(dtype, (*shape[:-1], round_up(shape[-1], 8))), shape=tuple(shape))


class Unfused:
    """Queries are seen as [batch, key head, head in its group, row]."""

    def __init__(self, layouts: Layouts, scale: float, limits: Limits, window: int, target: Target) -> None:
        self.scale, self.limits, self.window, self.target = scale, limits, window, target
        (batch, heads, seq, _), (_, kv_heads, self.keys, dim) = layouts["q"].shape, layouts["k"].shape
        self.given, self.dtype = dict(layouts), layouts["q"].dtype
        if "mask" in layouts:
            self.given["mask"] = layouts["mask"].broadcast((batch, heads, seq, self.keys))
        self.by_query = {
            name: self.given[name].split(1, kv_heads) for name in ("q", "o", "mask", "lse") if name in layouts
        }
        self.k_source, self.k_t = (
            layouts["k"].permuted((0, 1, 3, 2)),
            _padded(self.dtype, (batch, kv_heads, dim, self.keys)),
        )
        self.v = (
            ("v_kept", Layout.dense(self.dtype, layouts["v"].shape)) if "kv_len" in layouts else ("v", layouts["v"])
        )

    def _chunks(self, most: int) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
        """Each one's corner and shape."""
        shape, steps, size = self.by_query["q"].shape[:4], list[int](), max(self.keys, 1)
        if math.prod(shape) * size <= most:
            yield (0,) * 4, shape
            return
        for extent in map(fixed, reversed(shape)):
            steps.insert(0, max(1, min(extent, most // fixed(size))))
            size *= steps[0]
        for corner in itertools.product(*map(range, (0,) * 4, shape, steps)):
            yield corner, tuple(min(step, extent - at) for at, step, extent in zip(corner, steps, shape, strict=True))

    def _views(self, corner: Sequence[int], shape: Sequence[int]) -> dict[str, tuple[AddressOf, Layout]]:
        def part(name: str, layout: Layout, axes: int) -> tuple[AddressOf, Layout]:
            offset = (
                sum(at * stride for at, stride in zip(corner[:axes], layout.strides, strict=False)) * layout.dtype.size
            )
            own = replace(layout, shape=(*shape[:axes], *layout.shape[axes:]), align=math.gcd(layout.align, offset))
            return AddressOf(name, offset), own

        return {
            **{name: part(name, layout, 4) for name, layout in self.by_query.items()},
            "k_t": part("k_t", self.k_t, 2),
            "v": part(*self.v, 2),
            "scores": (AddressOf("scores"), _padded(self.dtype.accumulator, (*shape, self.keys))),
            "weights": (AddressOf("weights"), _padded(self.dtype, (*shape, self.keys))),
        }

    def _products(
        self, views: Mapping[str, tuple[AddressOf, Layout]]
    ) -> Iterator[tuple[Contraction, Layouts, dict[str, AddressOf]]]:
        for name, spec, alpha, roles in (
            ("attention_scores", "bhgid,bhdj->bhgij", self.scale, ("q", "k_t", "scores")),
            ("attention_output", "bhgij,bhjd->bhgid", 1 / self._gain, ("weights", "v", "o")),
        ):
            layouts = {role: views[own][1] for role, own in zip("aby", roles, strict=True)}
            loops = bind(parse_spec(spec), {role: layouts[role].shape for role in "ab"}, {})
            contraction = Contraction(name, loops, SUM_PROD, self.dtype.accumulator, alpha=alpha)
            yield contraction, layouts, {role: views[own][0] for role, own in zip("aby", roles, strict=True)}

    @property
    def _gain(self) -> float:
        return _F16_GAIN if self.dtype is F16 else 1.0

    @staticmethod
    def _softmax_roles(views: Mapping[str, tuple[AddressOf, Layout]]) -> tuple[Layouts, dict[str, AddressOf]]:
        roles = {"x": "scores", "y": "weights", "mask": "mask", "lse": "lse"}
        own = {role: views[name] for role, name in roles.items() if name in views}
        return {role: view[1] for role, view in own.items()}, {role: view[0] for role, view in own.items()}

    def configure(self, chunk_scores: int = CHUNK_SCORES) -> Steps:
        return self._steps(chunk_scores, self._views(*next(self._chunks(chunk_scores))))

    def _steps(self, chunk_scores: int, views: Mapping[str, tuple[AddressOf, Layout]]) -> Steps:
        scores, output = (
            configure_contraction(c, Nest.of(c, own), self.target, None) for c, own, _ in self._products(views)
        )
        softmax = configure_softmax(self._softmax_roles(views)[0], self.target, None)
        return Steps(chunk_scores, configure_copy(self.k_source, self.k_t, None), scores, softmax, output)

    def _blanking(self, name: str, layout: Layout, rows: Sequence[int], corner: Sequence[int], is_scores: bool) -> Plan:
        kv_len = self.given["kv_len"].broadcast(self.given["q"].shape[:1]) if "kv_len" in self.given else None
        limits = self.limits if is_scores else Limits(False, False, False)
        if layout.count == 0 or not (limits.causal or kv_len):
            return Plan()
        dtype, filler = (layout.dtype, -math.inf) if is_scores else (UNSIGNED[layout.dtype.size], 0)
        arguments: dict[str, Argument] = {
            "x": AddressOf(name),
            "x_row_stride": layout.strides[len(rows) - 1],
            "width": 1 if is_scores else layout.shape[-1],
            "first_batch": corner[0],
            "first_query": corner[-1],
            "seq": self.given["q"].shape[2],
            "seq_kv": self.keys,
            "window": self.window,
            "kv_len_batch_stride": kv_len.strides[0] if kv_len else 0,
            **Divisor.arguments("rows_per_batch", math.prod(rows[1:])),
            **Divisor.arguments("queries", rows[-1]),
        }
        built = _blank(self.target, f"blank_{name}", dtype, limits, kv_len.dtype if kv_len else None, filler)
        return Plan((built.launch(math.prod(rows), arguments),))

    def plan(self, steps: Steps) -> Plan:
        target, (v_name, v) = self.target, self.v
        plans = [plan_copy("transpose_k", self.k_source, self.k_t, target, steps.transpose, ("k", "k_t"))]
        scratch = {"k_t": self.k_t}
        if v_name != "v":  # a weight of zero would not hide a NaN past kv_len
            copy = configure_copy(self.given["v"], v, None)
            plans += [plan_copy("copy_v", self.given["v"], v, target, copy, ("v", v_name))]
            plans += [self._blanking(v_name, v, v.shape[:2], (0, 0), is_scores=False)]
            scratch[v_name] = v
        for corner, shape in self._chunks(steps.chunk_scores):
            views = self._views(corner, shape)
            own = self._steps(steps.chunk_scores, views) if any(corner) else steps
            first, second = (
                plan_contraction(contraction, layouts, target, config, buffers)
                for (contraction, layouts, buffers), config in zip(
                    self._products(views), (own.scores, own.output), strict=True
                )
            )
            layouts, buffers = self._softmax_roles(views)
            plans += [
                first,
                self._blanking("scores", views["scores"][1], shape, corner, is_scores=True),
                plan_softmax(layouts, 1.0, None, target, own.softmax, buffers, self._gain),
                second,
            ]
            scratch = {name: views[name][1] for name in ("scores", "weights")} | scratch
        sizes = {name: layout.shape[0] * layout.strides[0] * layout.dtype.size for name, layout in scratch.items()}
        return sum(plans, Plan(scratch=sizes))
