"""What only a real GPU, with PyTorch built for it, can show. `scripts/gpu-check` runs these."""

import pytest

import gpukit
from tests.library.cases import CASES


@pytest.fixture(autouse=True)
def real_gpu(torch):
    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU here")


@pytest.mark.parametrize("case", CASES)
def test_each_function_on_a_stream_of_its_own(torch, case):
    with torch.cuda.stream(torch.cuda.Stream()):
        CASES[case](lambda array: torch.from_numpy(array.copy()).cuda(), lambda tensor: tensor.cpu().numpy())


@pytest.mark.parametrize("queries", [1, 512])
def test_a_warm_call_is_captured_in_a_graph(torch, queries):
    q, k, v = (torch.randn(2, 4, seq, 128, dtype=torch.float16, device="cuda") for seq in (queries, 4096, 4096))
    lengths, graph = torch.tensor([600, 4096], device="cuda"), torch.cuda.CUDAGraph()
    gpukit.attention(q, k, v, causal=True, kv_len=lengths)
    with torch.cuda.graph(graph):
        o = gpukit.attention(q, k, v, causal=True, kv_len=lengths)
    q.normal_()
    lengths -= 50
    graph.replay()
    assert torch.equal(o, gpukit.attention(q, k, v, causal=True, kv_len=lengths))
