"""Generates text with a pretrained model and its ordinary key-value cache, which grows by a token at every step.

There is no static cache, no padding of the prompt, and no list of lengths to compile for.
"""

import argparse

from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_limber

PROMPTS = [
    "A compiler is a program that",
    "When the old lighthouse keeper opened the door that morning, he saw",
    "The recipe calls for",
]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--tokens", type=int, default=40, help="the most to add to each prompt")
    parser.add_argument("--device", default="limber")
    options = parser.parse_args(arguments)

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model).to(options.device)

    generated = 0
    for prompt in options.prompts:
        inputs = tokenizer(prompt, return_tensors="pt").to(options.device)
        (tokens,) = model.generate(
            **inputs, max_new_tokens=options.tokens, repetition_penalty=1.3, pad_token_id=tokenizer.eos_token_id
        )
        generated += len(tokens) - inputs["input_ids"].shape[1]
        print(tokenizer.decode(tokens.tolist(), skip_special_tokens=True), end="\n\n")
    print(f"{generated} tokens took {torch_limber.metrics().compiles} compiles")


if __name__ == "__main__":
    main()
