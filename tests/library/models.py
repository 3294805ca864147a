"""Tiny Hugging Face models of several families, with random weights, and a padded batch for them."""

import copy

SEQ = 11
_SIZES = {"vocab_size": 40, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.3}
_LAYERS = {**_SIZES, "hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16, "num_hidden_layers": 1}
_GROUPED = {**_LAYERS, "num_key_value_heads": 1, "head_dim": 8}
_ALTERNATING = {**_GROUPED, "num_hidden_layers": 2, "sliding_window": 4}
_LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 8}

# By model type: its task, its config, and the options that gpukit must get from a padded batch.
FAMILIES = {
    "llama": ("CausalLM", _GROUPED, {"causal"}),
    "gpt2": ("CausalLM", {**_SIZES, "n_embd": 16, "n_head": 2, "n_layer": 1}, {"causal"}),
    "gemma2": (
        "CausalLM",
        {**_ALTERNATING, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4},
        {"causal", "window", "softcap"},
    ),
    "gpt_oss": (
        "CausalLM",
        {**_ALTERNATING, "num_local_experts": 2, "num_experts_per_tok": 2},
        {"causal", "window", "sinks"},
    ),
    "deepseek_v3": ("CausalLM", {**_LAYERS, **_LATENT, "num_key_value_heads": 2}, {"causal"}),
    "bert": ("MaskedLM", _LAYERS, set()),
    "modernbert": (
        "MaskedLM",
        {**_LAYERS, "num_hidden_layers": 2, "local_attention": 4, "cls_token_id": 1, "sep_token_id": 2},
        {"window"},
    ),
    "t5": (
        "Seq2SeqLM",
        {**_SIZES, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_heads": 2, "num_layers": 1, "decoder_start_token_id": 1},
        {"causal", "bias"},
    ),
}


def model_pair(torch, transformers, family, task=None, config=None):
    """The same model with gpukit's attention and with the eager one."""
    task, config = (task, config) if task else FAMILIES[family][:2]
    config = transformers.AutoConfig.for_model(family, **config)
    models = []
    for name in ("gpukit", "eager"):
        torch.manual_seed(0)
        maker = getattr(transformers, f"AutoModelFor{task}")
        models.append(maker.from_config(copy.deepcopy(config), attn_implementation=name).eval())
    return models


def padded_batch(torch, on_the_left=True):
    tokens = torch.randint(3, _SIZES["vocab_size"], (2, SEQ), generator=torch.Generator().manual_seed(0))
    is_real = torch.arange(SEQ) >= torch.tensor([[3], [0]])
    is_real = is_real if on_the_left else is_real.flip(1)
    return {"input_ids": tokens * is_real, "attention_mask": is_real.long()}


def logits_and_gradients(torch, model, inputs):
    """Padding is left out, since eager attention gives a query that sees nothing the mean of v, and gpukit zeros."""
    if model.config.is_encoder_decoder:
        logits = model(**inputs, decoder_input_ids=inputs["input_ids"][:, :7]).logits
    else:
        logits = model(**inputs).logits[inputs.get("attention_mask", torch.ones_like(inputs["input_ids"])).bool()]
    weights = torch.randn(logits.shape, generator=torch.Generator().manual_seed(1)).to(logits)
    names, parameters = zip(*model.named_parameters(), strict=True)
    return logits, dict(zip(names, torch.autograd.grad(logits, parameters, weights), strict=True))


def check_agreement(torch, ours, eager, inputs, tolerance=1e-4):
    """The tolerance is relative to the largest logit, and to each gradient's largest element."""
    logits, gradients = logits_and_gradients(torch, ours, inputs)
    wanted_logits, wanted = logits_and_gradients(torch, eager, inputs)
    assert (logits - wanted_logits).abs().max() <= tolerance * wanted_logits.abs().max()
    least = max(each.abs().max() for each in wanted.values()) / 100  # that of a key's bias is 0, but for rounding
    for name, gradient in gradients.items():
        assert (gradient - wanted[name]).abs().max() <= tolerance * max(wanted[name].abs().max(), least), name


def check_generation(torch, ours, eager, inputs, **options):
    """A random model may repeat one token whatever it sees, so the logits are compared too."""
    options |= {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    got, wanted = (model.generate(**inputs, do_sample=False, **options) for model in (ours, eager))
    assert torch.equal(got.sequences, wanted.sequences)
    torch.testing.assert_close(got.logits, wanted.logits, rtol=1e-4, atol=1e-4)
