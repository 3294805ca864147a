"""What a user may set in the backward pass's Config."""

from gpukit.ops.attention_backward.config import BackwardConfig, BackwardTask
from gpukit.ops.attention_backward.heuristics import config_needs
from gpukit.ops.attention_backward.lowering import FUSED
from gpukit.ops.attention_backward.unfused import product_tasks
from gpukit.ops.contract.knobs import contraction_knobs
from gpukit.ops.knobs import SWITCH, Knob, Knobs, powers_of_two

_STEPS = range(16, 129, 16)


def backward_knobs(task: BackwardTask, config: BackwardConfig) -> Knobs:
    if config.variant in FUSED:
        return Knobs.of(
            Knob("warps", (4, 8)),
            Knob("query_step", _STEPS),
            Knob("key_step", _STEPS),
            Knob("stages", range(2, 9)),
            Knob("half_steps", SWITCH),
            Knob("separate_dq", SWITCH),
            Knob("separate_dv", SWITCH),
            Knob("splits", range(1, 1025)),
            needs=config_needs(task, config),
        )
    if config.variant == "simt":
        return Knobs.of(Knob("warps", powers_of_two(1, 8)))
    if config.products is None:
        return Knobs()
    knobs = Knobs.of(Knob("chunk_scores", powers_of_two(2**24, 2**30)))
    for name, product in product_tasks(task, config.chunk_scores).items():  # each has the knobs of a contraction
        knobs |= contraction_knobs(product, getattr(config.products, name)).within(f"products.{name}")
    return knobs
