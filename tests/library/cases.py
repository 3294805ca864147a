"""Calls that must work, and calls that must be refused, on every kind of array.

`give` turns a NumPy array into that kind, and `take` turns a result back.
"""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import gpukit


def numbers(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def softmax_of(scores, visible=True):
    weights = np.exp(scores.astype(float)) * visible
    return weights / weights.sum(-1, keepdims=True)


def attention_of(q, k, v, lengths):
    visible = np.arange(k.shape[2]) < np.reshape(lengths, (-1, 1, 1, 1))
    return softmax_of(q.astype(float) @ k.swapaxes(2, 3) / q.shape[3] ** 0.5, visible) @ v


def moves(give, take):
    x = numbers(3, 5, 7)
    assert_array_equal(take(gpukit.transpose(give(x))), x.swapaxes(1, 2))
    assert_array_equal(take(gpukit.permute(give(x), [2, 0, -2])), x.transpose(2, 0, 1))
    assert_array_equal(take(gpukit.permute(give(x), range(3)[::-1])), x.T)
    assert take(gpukit.transpose(give(numbers(0, 4)))).shape == (4, 0)


def ger(give, take):
    x = numbers(10)
    y = numbers(7)
    a = numbers(5, 7)
    theirs = give(a.copy())
    assert gpukit.ger(-2, give(x), give(y), theirs, incx=2) is theirs
    assert_allclose(take(theirs), a - 2 * np.outer(x[::2], y), atol=1e-6)
    flat = gpukit.ger(1, give(x), give(y), give(np.zeros(8, np.float32)), m=2, n=2, lda=4, order="col")
    assert_allclose(take(flat).reshape(2, 4), np.pad(np.outer(y[:2], x[:2]), [(0, 0), (0, 2)]))


def softmax(give, take):
    x = numbers(2, 4, 9)
    mask = np.arange(9) != 1
    out = give(np.zeros((2, 4, 9), np.float32))
    assert gpukit.softmax(give(x), scale=0.5, mask=give(mask), causal=True, out=out) is out
    assert_allclose(take(out), softmax_of(x / 2, mask & np.tri(4, 9, 5, bool)), atol=1e-6)


def attention(give, take):
    q = numbers(2, 2, 1, 16, dtype="f2")
    k = numbers(2, 1, 600, 16, dtype="f2")
    v = numbers(2, 1, 600, 16, dtype="f2")
    for lengths, given in (
        ([7, 600], [7, 600]),
        ([300, 2], [300, 2]),
        (9, 9),
        ([8, 3], np.array([8, 3])),
        ([5, 6], give(np.array([5, 6]))),
    ):
        o, lse = gpukit.attention(give(q), give(k), give(v), kv_len=given, return_lse=True)
        assert_allclose(take(o), attention_of(q, k, v, lengths), atol=4e-3)
        assert (take(lse).shape, take(lse).dtype) == ((2, 2, 1), np.float32)


def attention_scores(give, take):
    """Every option that changes a score, in a window that is not causal, and with a narrower v."""
    q = numbers(1, 2, 5, 16, dtype="f2")
    k = numbers(1, 1, 9, 16, dtype="f2")
    v = numbers(1, 1, 9, 8, dtype="f2")
    bias = numbers(5, 9)
    slopes = np.float32([0.5, 0.25])
    sinks = np.float32([1, -1])
    distance = abs(np.arange(4, 9)[:, None] - np.arange(9))
    scores = 2 * np.tanh(q.astype(float) @ k.swapaxes(2, 3) / 4 / 2) + bias - slopes[:, None, None] * distance
    weights = np.exp(scores) * (distance < 3)
    wanted = weights @ v / (weights.sum(-1, keepdims=True) + np.exp(sinks)[:, None, None])
    arrays = {"bias": give(bias), "alibi": give(slopes), "sinks": give(sinks)}
    o = gpukit.attention(give(q), give(k), give(v), softcap=2, window=3, **arrays)
    assert_allclose(take(o), wanted, atol=4e-3)


def attention_layouts(give, take):
    """Sequences of 2, 0 and 3 queries, with 5, 1 and 2 keys: packed, and then in pages of 2."""
    q = numbers(5, 2, 16, dtype="f2")
    k = numbers(8, 1, 16, dtype="f2")
    v = k[::-1].copy()
    wanted = np.empty(q.shape)
    for queries, keys in ((slice(0, 2), slice(0, 5)), (slice(2, 5), slice(6, 8))):
        own = [rows.swapaxes(0, 1)[None] for rows in (q[queries], k[keys], v[keys])]
        wanted[queries] = attention_of(*own, keys.stop - keys.start)[0].swapaxes(0, 1)
    offsets = give(np.int32([0, 2, 2, 5]))
    o, lse = gpukit.attention(
        give(q), give(k), give(v), cu_seqlens_q=offsets, cu_seqlens_kv=give(np.array([0, 5, 6, 8])), return_lse=True
    )
    assert_allclose(take(o), wanted, atol=4e-3)
    assert take(lse).shape == (5, 2)

    pools = np.full((2, 6, 1, 2, 16), np.nan, "f2")
    pools[:, [4, 4, 0, 0, 2, 5, 1, 1], :, [0, 1, 0, 1, 0, 0, 0, 1]] = np.stack([k, v], 1)
    table = give(np.int32([[4, 0, 2], [5, -1, -1], [1, 99, 99]]))
    o = gpukit.attention(
        give(q), give(pools[0].copy()), give(pools[1].copy()), cu_seqlens_q=offsets, page_table=table, kv_len=[5, 1, 2]
    )
    assert_allclose(take(o), wanted, atol=4e-3)


def matmul(give, take):
    a = numbers(9, 5)
    b = numbers(9, 6)
    c = numbers(5, 6)
    theirs = give(c.copy())
    gpukit.matmul(give(a), give(b), trans_a=True, alpha=2, beta=-1, c=theirs, out=theirs)
    assert_allclose(take(theirs), 2 * a.T @ b - c, atol=1e-5)
    y = gpukit.matmul(give(a), give(c), bias=give(b[0]), activation="relu")
    assert_allclose(take(y), np.maximum(a @ c + b[0], 0), atol=1e-5)
    assert take(gpukit.matmul(give(numbers(3)), give(numbers(3)))).shape == ()
    assert_array_equal(take(gpukit.matmul(give(a[:, :0]), give(c[:0]))), np.zeros((9, 6)))


def contract(give, take):
    a = numbers(12)
    b = numbers(3)
    terms = np.lib.stride_tricks.sliding_window_view(a, 3)[:8] + b
    options = {"sizes": {"i": 8}, "semiring": "max-plus"}
    y, indices = gpukit.contract("y[i] = a[i+r] * b[r]", give(a), give(b), **options, return_indices=True)
    assert_array_equal(take(y), terms.max(1))
    assert_array_equal(take(indices), terms.argmax(1))
    out = give(np.ones(8, np.float32))
    gpukit.contract("y[i] = a[i+r] * b[r]", give(a), give(b), **options, accumulate=True, out=out)
    assert_array_equal(take(out), terms.max(1, initial=1))


def einsum(give, take):
    a = numbers(4, 5)
    b = numbers(5, 6)
    c = numbers(6, 4)
    out = give(np.zeros((4, 4), np.float32))
    assert gpukit.einsum("ij,jk,kl", give(a), give(b), give(c), out=out) is out
    assert_allclose(take(out), a @ b @ c, atol=1e-5)
    assert_array_equal(take(gpukit.einsum("ij->j", give(a), semiring="max-plus")), a.max(0))


def conv2d(give, take):
    x = numbers(1, 5, 6, 2)
    w = numbers(3, 3, 2, 4)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2))
    y = gpukit.conv2d(give(x), give(w), stride=(2, 1), padding=1)
    assert_allclose(take(y), np.einsum("npqcrs,rsck->npqk", windows[:, ::2], w), atol=1e-5)
    y = gpukit.conv2d(give(x), give(w), padding="same", bias=give(numbers(4)), activation="relu")
    assert_allclose(take(y), np.maximum(np.einsum("npqcrs,rsck->npqk", windows, w) + numbers(4), 0), atol=1e-5)


_ATTENTION = (attention, attention_scores, attention_layouts)
CASES = {case.__name__: case for case in (moves, ger, softmax, *_ATTENTION, matmul, contract, einsum, conv2d)}


def _square(give):
    return give(numbers(4, 4))


def _heads(give):
    return [give(numbers(1, 1, 4, 8))] * 3


def _packed(give, **arrays):
    offsets = give(np.int32([0, 1, 4]))
    arrays = {"cu_seqlens_q": offsets, "cu_seqlens_kv": offsets} | {name: give(own) for name, own in arrays.items()}
    return gpukit.attention(*[give(numbers(4, 1, 8))] * 3, **arrays)


def _paged(give, table, **options):
    return gpukit.attention(*_heads(give), page_table=give(np.array(table)), **options)


def _shifted(give):
    whole = numbers(5, 4)
    return gpukit.matmul(_square(give), _square(give), beta=1, c=give(whole[:4]), out=give(whole[1:]))


REFUSALS = {
    "out is written, and overlaps a": lambda give: gpukit.matmul(a := _square(give), a, out=a),
    "out is written, and overlaps b": lambda give: gpukit.matmul(_square(give), b := _square(give), beta=1, c=b, out=b),
    "out is written, and overlaps c": _shifted,
    "out is written, and overlaps operand 1": lambda give: gpukit.einsum(
        "ij,jk", _square(give), b := _square(give), out=b
    ),
    "out has shape": lambda give: gpukit.softmax(_square(give), out=give(numbers(4))),
    "out is f16": lambda give: gpukit.softmax(_square(give), out=give(numbers(4, 4, dtype="f2"))),
    "b must be an array, not None": lambda give: gpukit.matmul(_square(give), None),
    "matmul needs c": lambda give: gpukit.matmul(_square(give), _square(give), beta=1),
    "accumulate needs c or out": lambda give: gpukit.contract("ij,jk", _square(give), _square(give), accumulate=True),
    "a bias is no mask": lambda give: gpukit.softmax(_square(give), mask=_square(give)),
    r"x.permute\(0, 2, 3, 1\)": lambda give: gpukit.conv2d(give(numbers(1, 3, 8, 8)), give(numbers(16, 3, 3, 3))),
    "padding must be": lambda give: gpukit.conv2d(*_heads(give)[:2], padding=np.array([[0, 1], [2, 3]])),
    "kv_len holds 5": lambda give: gpukit.attention(*_heads(give), kv_len=[5]),
    "kv_len is f64": lambda give: gpukit.attention(*_heads(give), kv_len=[1.5]),
    "kv_len is bool": lambda give: [gpukit.attention(*_heads(give), kv_len=[count]) for count in (1, True)],
    "kv_len has shape": lambda give: gpukit.attention(*_heads(give), kv_len=[[1]]),
    "softcap must be above 0": lambda give: gpukit.attention(*_heads(give), softcap=0),
    "bias is bool": lambda give: gpukit.attention(*_heads(give), bias=give(np.ones(4, bool))),
    "bias has shape": lambda give: gpukit.attention(*_heads(give), bias=give(numbers(4, 5))),
    "alibi has shape": lambda give: gpukit.attention(*_heads(give), alibi=give(numbers(2))),
    "sinks has shape": lambda give: gpukit.attention(*_heads(give), sinks=give(numbers(1, 1))),
    "v has shape": lambda give: gpukit.attention(*_heads(give)[:2], give(numbers(1, 1, 5, 16))),
    "go together": lambda give: gpukit.attention(*_heads(give), cu_seqlens_kv=give(np.int32([0, 4]))),
    "bias cannot go with cu_seqlens_q": lambda give: _packed(give, bias=numbers(4, 4)),
    "cu_seqlens_kv has 2 offsets": lambda give: _packed(give, cu_seqlens_kv=np.int32([0, 4])),
    "cu_seqlens_q is f32": lambda give: _packed(give, cu_seqlens_q=np.float32([0, 1, 4])),
    "cu_seqlens_kv cannot go with pages": lambda give: _packed(give, page_table=np.int32([[0], [0]])),
    "page_table needs kv_len": lambda give: _paged(give, [[0]]),
    "page_table has shape": lambda give: _paged(give, [[0], [0]], kv_len=1),
    "kv_len holds 9": lambda give: _paged(give, [[0, 0]], kv_len=9),
    "unknown softmax variant": lambda give: gpukit.softmax(_square(give), variant="best"),
}
