import numpy as np
import pytest

from gpukit.dtypes import F16, F32
from gpukit.errors import InputError
from gpukit.layouts import Axis, Layout, merge_axes


def offsets(shape, strides):
    return (np.indices(shape).reshape(len(shape), -1).T @ np.array(strides, int)).tolist()


def random_layouts(count=400):
    rng = np.random.default_rng(0)
    for _ in range(count):
        shape = tuple(rng.choice([1, 2, 3, 4, 8], rng.integers(1, 4)).tolist())
        strides = tuple(rng.choice([0, 1, 1, 1, -1, 2, 4, 8, 12, -16], len(shape)).tolist())
        yield Layout(F16, shape, strides, int(rng.choice([2, 4, 16, 16])))


def test_spans_and_repeats_agree_with_the_offsets():
    for layout in random_layouts():
        places = offsets(layout.shape, layout.strides)
        assert layout.span_bytes == 2 * (max(places) - min(places) + 1)
        assert layout.may_repeat or len(set(places)) == layout.count


def test_the_vector_width_is_the_widest_that_is_contiguous_and_aligned():
    def fits(layout, width):
        if layout.shape[-1] % width:
            return False
        vectors = np.reshape(offsets(layout.shape, layout.strides), (-1, width)) + layout.align // 2
        return (np.diff(vectors) == 1).all() and not (vectors[:, 0] % width).any() and layout.align >= 2 * width

    for layout in random_layouts():
        assert layout.vector_width() == max(width for width in (1, 2, 4, 8) if fits(layout, width))


def test_merging_keeps_every_offset_in_order():
    for layout in filter(lambda layout: layout.count > 1, random_layouts()):
        merged = merge_axes([Axis(e, (s,)) for e, s in zip(layout.shape, layout.strides, strict=True)])
        assert offsets([a.extent for a in merged], [a.strides[0] for a in merged]) == offsets(
            layout.shape, layout.strides
        )


def test_axes_merge_only_where_every_operand_agrees():
    axes = [Axis(2, (12, 0)), Axis(1, (99, 99)), Axis(3, (4, 0)), Axis(4, (1, 1))]
    assert merge_axes(axes) == [Axis(6, (4, 0)), Axis(4, (1, 1))]


def test_views_are_numpys():
    array = np.zeros((4, 1, 6), np.float32)[::-1, :, ::2]
    assert Layout.of(array).permuted((2, 0, 1)) == Layout.of(array.transpose(2, 0, 1))
    spread = Layout.of(array).broadcast((2, 4, 5, 3))
    assert spread == Layout.of(np.broadcast_to(array, (2, 4, 5, 3)))
    assert (spread.stored_bytes, spread.may_repeat, Layout.of(array).may_repeat) == (48, True, False)
    assert Layout.dense(F32, (0, 3)).span_bytes == 0


def test_elements_off_their_own_alignment_are_refused():
    for array in (np.zeros(9, np.uint8)[1:].view(np.float32), np.zeros(3, "f4,u1")["f0"]):
        with pytest.raises(InputError, match="copy it first"):
            Layout.of(array)
