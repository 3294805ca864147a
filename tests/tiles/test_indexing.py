import numpy as np
import pytest

from gpukit.dtypes import I32, I64, U32, U64
from gpukit.layouts import Axis
from gpukit.tiles.indexing import WHOLE, Axes, Divisor, Tiling, index_bits
from tests.ptx.kit import kernel, mapped


@pytest.mark.parametrize(("dtype", "numerators"), [(U32, U32), (U32, I32), (U64, U64), (U64, I64)], ids=str)
def test_a_divisor_is_exact_at_its_limits(dtype, numerators):
    top, rng = 2 ** (dtype.bits - 1) - 1, np.random.default_rng(0)
    powers = [2**power + step for power in (2, 8, 16, 30, dtype.bits - 2) for step in (-1, 0, 1)]
    for divisor in [1, 2, 7, 641, 6_700_417, top - 1, top, top + 1, *powers, *rng.integers(1, top, 4).tolist()]:
        last = top // divisor * divisor
        edges = [min(max(base + step, 0), top) for base in (0, divisor, last, top) for step in (-1, 0, 1)]
        n, k = np.array([*edges, *rng.integers(0, top, 52).tolist()], numerators.numpy), kernel()
        divide = Divisor(k, "d", "", dtype).divide
        got = mapped(k, lambda value, divide=divide: [*divide(value)], n, **Divisor.arguments("d", divisor, dtype))
        assert [*zip(*(part.tolist() for part in got), strict=True)] == [divmod(each, divisor) for each in n.tolist()]


def test_32_bits_leave_room_for_a_last_block():
    assert [index_bits(count) for count in (0, 2**31 - 2**20 - 1, 2**31 - 2**20, 2**40)] == [32, 32, 64, 64]


@pytest.mark.parametrize("bits", [32, 64])
def test_tiles_are_numbered_from_the_innermost_axis(bits):
    axes = [Axis(4, (-(2**33), 0)), Axis(9, (77, 5)), Axis(5, (1000, 3)), Axis(27, (1, 2))]
    tiling, k = Tiling.of("xy", axes, (1, WHOLE, 4, 8), bits), kernel()
    assert (tiling.count(axes), tiling.formula) == (32, "extent0 * ceil(extent2 / 4) * ceil(extent3 / 8)")
    place = Axes(k, tiling).locate(k.thread)
    got = mapped(k, lambda: [*map(place.offset, "xy"), place.valid(2), place.valid(3)], **tiling.arguments(axes))
    a, c, d = np.unravel_index(range(32), (4, 2, 4))
    np.testing.assert_array_equal(got, [-(2**33) * a + 4000 * c + 8 * d, 12 * c + 16 * d, 4 - 3 * c, 8 - 5 * (d == 3)])
