"""Hugging Face models with `attn_implementation="gpukit"`, beside the same models with eager attention."""

import importlib
import itertools
import runpy
from pathlib import Path

import pytest

import gpukit
from tests.library.models import FAMILIES, SEQ, check_agreement, check_generation, model_pair, padded_batch

pytestmark = pytest.mark.filterwarnings("ignore::gpukit.SimulatorWarning", "ignore:.*torch.jit.:DeprecationWarning")

GENERATING = [family for family, (task, *_) in FAMILIES.items() if task != "MaskedLM"]
LLAMA = FAMILIES["llama"][1]
PACKED_POSITIONS = [[0, 1, 2, 3, 4, 5, 0, 1, 2, 3, 4], [7, 8, 0, 0, 1, 2, 3, 4, 5, 6, 7]]


def spy_on(monkeypatch, attention):
    """A list that gets the options of each call, less those that are off."""
    calls = []

    def spy(q, k, v, **options):
        calls.append({name: value for name, value in options.items() if value is not None and value is not False})
        return attention(q, k, v, **options)

    monkeypatch.setattr("gpukit.transformers.attention", spy)
    return calls


@pytest.fixture
def calls(transformers, monkeypatch):
    return spy_on(monkeypatch, gpukit.attention)


@pytest.fixture
def quick_calls(transformers, monkeypatch):
    """For tests of which options are passed: PyTorch works out what they mean, in place of the simulator."""
    return spy_on(monkeypatch, importlib.import_module("tests.library.torch_attention").attention)


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients(torch, transformers, calls, family):
    task, _, options = FAMILIES[family]
    check_agreement(torch, *model_pair(torch, transformers, family), padded_batch(torch, task == "CausalLM"))
    assert set().union(*calls) - {"scale"} == {"mask", *options}
    assert {call["mask"].shape for call in calls if "mask" in call} == {(2, 1, 1, SEQ)}


@pytest.mark.parametrize("family", GENERATING)
def test_generation_from_a_padded_batch(torch, transformers, calls, family):
    check_generation(torch, *model_pair(torch, transformers, family), padded_batch(torch, family != "t5"))
    assert {call["mask"].shape[2] for call in calls if "mask" in call} == {1}


def test_a_static_cache_passes_its_length(torch, transformers, calls):
    pair = model_pair(torch, transformers, "gemma2")
    check_generation(torch, *pair, padded_batch(torch), cache_implementation="static")
    assert [int(call["kv_len"]) for call in calls if "kv_len" in call] == [SEQ, SEQ + 1, SEQ + 2]
    assert {call["mask"].shape[2] for call in calls} == {1}


def test_packed_sequences_pass_their_offsets(torch, transformers, calls):
    inputs = {"input_ids": padded_batch(torch)["input_ids"], "position_ids": torch.tensor(PACKED_POSITIONS)}
    check_agreement(torch, *model_pair(torch, transformers, "gemma2"), inputs | {"use_cache": False})
    assert [("mask" in call, call["cu_seqlens_q"].tolist()) for call in calls] == [(False, [0, 6, 11, 13, 14, 22])] * 2


def test_autocast_reaches_the_fused_kernels(torch, transformers, calls):
    """Rotary positions leave q and k in f32 there, beside a v in 16 bits."""
    with torch.autocast("cpu", torch.float16):
        check_agreement(torch, *model_pair(torch, transformers, "llama"), padded_batch(torch), tolerance=1e-2)


def test_a_model_compiles_whole(torch, transformers):
    ours, eager = model_pair(torch, transformers, "gemma2")
    torch.compiler.reset()
    ours.compile(fullgraph=True, backend="aot_eager")
    check_agreement(torch, ours, eager, padded_batch(torch) | {"use_cache": False})


def test_a_batch_with_no_padding_has_no_mask(torch, transformers, quick_calls):
    inputs = {name: tensor[1:] for name, tensor in padded_batch(torch).items()}
    for family in ("llama", "bert"):
        check_agreement(torch, *model_pair(torch, transformers, family), inputs)
    assert [call.keys() - {"scale"} for call in quick_calls] == [{"causal"}, set()]


def test_a_callers_own_mask(torch, transformers, quick_calls):
    ours, eager = model_pair(torch, transformers, "llama")
    tokens = padded_batch(torch)["input_ids"]
    visible = (torch.rand(2, 1, SEQ, SEQ) < 0.5) | torch.eye(SEQ, dtype=torch.bool)
    additive = torch.zeros(()).where(visible, torch.finfo(torch.float32).min)
    for mask in (visible, additive):
        torch.testing.assert_close(ours(tokens, mask).logits, eager(tokens, additive).logits)


@pytest.mark.parametrize(
    ("family", "config", "passed"),
    [
        ("bloom", {"vocab_size": 40, "hidden_size": 16, "n_head": 2, "n_layer": 1}, set()),
        ("doge", LLAMA, {"bias"}),
        ("llama4_text", {**LLAMA, "attention_chunk_size": 4, "moe_layers": [], "intermediate_size_mlp": 16}, {"mask"}),
    ],
    ids=["its own attention", "it edits the mask", "chunks"],
)
def test_a_model_that_needs_the_whole_mask_gets_it(torch, transformers, quick_calls, family, config, passed):
    check_generation(torch, *model_pair(torch, transformers, family, "CausalLM", config), padded_batch(torch))
    assert set().union(*quick_calls) - {"scale", "out"} == passed


def test_a_lazy_mask_means_what_the_eager_one_does(torch, transformers):
    """Both as options and as a tensor, for each kind of mask, with and without caches that hold earlier keys."""
    from gpukit.library.pytorch.lazy_mask import LazyMask
    from tests.library.torch_attention import attention

    utils = transformers.masking_utils
    makers = [utils.create_causal_mask, utils.create_sliding_window_causal_mask]
    makers += [utils.create_bidirectional_mask, utils.create_bidirectional_sliding_window_mask]
    configs = [
        transformers.MistralConfig(**LLAMA, sliding_window=4, attn_implementation=n) for n in ("gpukit", "eager")
    ]
    caches = [None, transformers.DynamicCache, lambda config: transformers.StaticCache(config=config, max_cache_len=20)]
    checked = 0
    for make, new_cache, cache_config, seen, queries in itertools.product(
        makers, caches, (configs[0], transformers.LlamaConfig(**LLAMA)), (0, 2, 6), (1, 5)
    ):
        if seen and not new_cache:
            continue
        cache = new_cache and new_cache(config=cache_config)
        if seen:
            cache.update(*torch.zeros(2, 2, 1, seen, 8), 0)
        padding = torch.arange(seen + queries) != torch.tensor([[0], [3]])
        lazy, eager = (make(config, torch.zeros(2, queries, 0), padding, cache=cache) for config in configs)
        assert isinstance(lazy, LazyMask)
        for own, wanted in ((lazy[:, :, -2:, :], eager[:, :, -2:, :]), (lazy.to("cpu"), eager)):
            q, k, v = torch.zeros(*own.shape[:3], 1), torch.zeros(2, 1, own.shape[3], 1), torch.eye(own.shape[3])
            assert torch.equal(attention(q, k, v[None, None], **own.options(may_pack=True)) > 0, wanted == 0)
            assert own.built is None and torch.equal(own, wanted) and torch.equal(own == 0, wanted == 0)
        checked += 1
    assert checked == 112


def test_what_no_family_above_passes(torch, transformers, quick_calls):
    """A sink for each query, queries that the batch shares, and causality with no mask."""
    attend = transformers.AttentionInterface()["gpukit"]
    q, k, v, sinks = torch.randn(1, 2, 3, 8), *torch.randn(2, 2, 2, 5, 8), torch.randn(2, 2, 3, 1)
    scores = (q @ k.mT).where(torch.ones(3, 5, dtype=torch.bool).tril(), -torch.inf)
    wanted = torch.cat([scores, sinks], -1).softmax(-1)[..., :-1] @ v
    o, _ = attend(torch.nn.Module(), q, k, v, None, scaling=1, is_causal=True, sinks=sinks)
    torch.testing.assert_close(o, wanted.transpose(1, 2))


def test_what_gpukit_lacks_is_refused_by_name(torch, transformers):
    model, _ = model_pair(torch, transformers, "llama", "CausalLM", {**LLAMA, "attention_dropout": 0.1})
    with pytest.raises(gpukit.UnsupportedError, match=r"the attention dropout is 0\.1"):
        model.train()(**padded_batch(torch))
    with pytest.raises(gpukit.UnsupportedError, match="output_attentions needs"):
        model.eval()(**padded_batch(torch), output_attentions=True)


def test_the_example_learns_as_it_does_with_eager_attention(torch, transformers, calls, tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    example = runpy.run_path(Path(__file__).parents[2] / "examples/fine_tune.py")
    words = dict.fromkeys(["[pad]", *" ".join(example["FACTS"]).split()])
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, unk_token="[pad]"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="[pad]").save_pretrained(tmp_path)
    model_pair(torch, transformers, "llama")[0].save_pretrained(tmp_path)

    ours, eager = (example["main"]([f"--model={tmp_path}", f"--attention={name}"]) for name in ("gpukit", "eager"))
    assert len(calls) == len(ours) and ours[-1] < ours[0]
    assert ours == pytest.approx(eager, rel=5e-3)
