"""Fine-tunes a small language model for a few steps, with gpukit's attention in both passes.

    python examples/fine_tune.py                  # CPU tensors: on the GPU if there is one, else the simulator
    python examples/fine_tune.py --device cuda    # the whole model on the GPU

It needs transformers, and downloads the model from Hugging Face. The model learns two made-up facts by heart.
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import gpukit.transformers  # noqa: F401 - it registers the name "gpukit"

FACTS = ["The capital of Zubrowka is Lutz.", "A quoll's favourite number is nine hundred and four."]


def main(arguments: list[str] | None = None) -> list[float]:
    """Returns the loss before each step."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--attention", choices=["gpukit", "eager"], default="gpukit")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--steps", type=int, default=4)
    options = parser.parse_args(arguments)

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(
        options.model, attn_implementation=options.attention, dtype=torch.float32
    )
    model.to(options.device).train()
    batch = tokenizer(FACTS, padding=True, padding_side="right", return_tensors="pt").to(options.device)
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)  # padding adds nothing to the loss

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    losses = []
    for step in range(1, options.steps + 1):
        with torch.autocast(options.device, torch.bfloat16):  # the fused kernels take 16 bits
            loss = model(**batch, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        print(f"step {step}: loss {losses[-1]:.3f}", flush=True)
    return losses


if __name__ == "__main__":
    main()
