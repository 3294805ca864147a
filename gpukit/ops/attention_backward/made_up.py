"""The forward pass's results, for a backward pass that is given none."""

import itertools
from typing import Any

import numpy as np

from gpukit.dtypes import Array
from gpukit.ops.attention.common import AttentionProblem
from gpukit.ops.attention.reference import scores_and_errors
from gpukit.ops.attention.reference_inputs import HeadInputs
from gpukit.ops.attention_backward.reference_blocks import KeyHead
from gpukit.ops.problem import Arrays
from gpukit.sizes import ceil_div

_EXACT_SCORES = 2**25  # about a second's work
_LEAST_SAMPLE = 64  # keys


def forward_results(problem: AttentionProblem[Any], inputs: Arrays, may_estimate: bool) -> dict[str, Array]:
    """o and lse. A large problem's may be estimated from a sample of the keys, which serves as well to verify it."""
    results = {name: np.zeros(inputs[name].shape, problem.dtype.accumulator.numpy) for name in ("o", "lse")}
    sample = max(_EXACT_SCORES // max(results["lse"].size, 1), _LEAST_SAMPLE) if may_estimate else problem.keys + 1
    for entry, number in itertools.product(range(problem.batch), range(problem.key_heads)):
        head = KeyHead.of(problem, {**inputs, **results}, entry, number)
        for queries, own in head.query_runs(np.arange(head.problem.seq)):
            for name, values in zip(results, _attend(problem, own, sample), strict=True):
                part = head.inputs[name][head.entry, head.heads]
                part[:, queries] = values.reshape(len(part), len(queries), *part.shape[2:])
    return results


def _attend(problem: AttentionProblem[Any], head: HeadInputs, sample: int) -> tuple[Array, Array]:
    first = int(head.visibility.first.min())
    stop = int(head.visibility.stop.max())
    step = max(ceil_div(stop - first, sample), 1)
    keys = np.arange(first, stop, step)
    q, k, v = (array.astype(np.float64) for array in (head.q, head.k[:, keys], head.v[:, keys]))
    scores, *_ = scores_and_errors(q, k.swapaxes(1, 2), keys, head.scoring, problem.dtype)
    scores = np.where(head.visibility.of(keys), scores + np.log(step), -np.inf)
    sinks = np.full((*q.shape[:2], 1), -np.inf) if head.scoring.sinks is None else head.scoring.sinks
    largest = np.maximum(scores.max(axis=2, keepdims=True, initial=-np.inf), sinks)
    if step > 1:  # where the sample may have missed the keys that count, their weights must not overflow
        floor = np.where(problem.alibi | (largest == -np.inf), 0, -np.inf)
        sinks = np.maximum(sinks, floor)
        largest = np.maximum(largest, floor)
    largest[largest == -np.inf] = 0
    weights = np.exp(scores - largest)
    total = weights.sum(axis=2, keepdims=True) + np.exp(sinks - largest)
    return weights @ np.nan_to_num(v) / np.where(total == 0, 1, total), largest + np.log(total)
