"""Options, layouts and Configs together, at random. Slots that no query sees hold NaN."""

import pytest

from gpukit.ops.attention.problem import Attention
from tests.ops.attention.drawing import ARCHES, draw_job
from tests.ops.running import check

DRAWS = [(variant, seed) for variant in Attention.variants for seed in range(12 if variant in ARCHES else 5)]


@pytest.mark.parametrize(("variant", "seed"), DRAWS)
def test_a_random_call(variant, seed):
    check(*draw_job(seed, variant))
