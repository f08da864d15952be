"""Fine-tunes a pretrained encoder to tell prose from code, on batches whose length changes at every step.

Each batch is padded only to its own longest text, and the last of an epoch is short. The loop is the one that you
would write for any other device.
"""

import argparse
import random
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, get_linear_schedule_with_warmup

import torch_limber


def labelled_texts(count: int) -> list[tuple[str, int]]:
    """Paragraphs of Python's documentation: half are prose (0), and half are examples or grammar (1)."""
    paragraphs = sorted({paragraph for topic in topics.values() for paragraph in topic.split("\n\n")})
    prose = [text for text in paragraphs if text[:1].isupper() and text.endswith(".")]
    code = [text for text in paragraphs if text.startswith("   ") and any(s in text for s in (">>>", "::=", " = "))]
    rng = random.Random(0)
    texts = [(text, label) for label, kind in enumerate([prose, code]) for text in rng.sample(kind, count // 2)]
    rng.shuffle(texts)
    return texts


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a name or a folder")
    parser.add_argument("--texts", type=int, default=280, help="a quarter of them are held out")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--device", default="limber")
    options = parser.parse_args(arguments)

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForSequenceClassification.from_pretrained(options.model, num_labels=2)
    model.to(options.device)

    def collate(pairs: list[tuple[str, int]]) -> dict[str, torch.Tensor]:
        texts, labels = zip(*pairs)
        tokens = tokenizer(list(texts), padding=True, truncation=True, max_length=128, return_tensors="pt")
        return {**tokens, "labels": torch.tensor(labels)}

    texts = labelled_texts(options.texts)
    held_out, training = texts[: len(texts) // 4], texts[len(texts) // 4 :]
    loader = torch.utils.data.DataLoader(training, batch_size=4, shuffle=True, collate_fn=collate)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    schedule = get_linear_schedule_with_warmup(optimizer, len(loader) // 10, options.epochs * len(loader))

    shapes = set()
    model.train()
    for epoch in range(options.epochs):
        total = 0.0
        for batch in loader:
            shapes.add(batch["input_ids"].shape)
            loss = model(**{name: tensor.to(options.device) for name, tensor in batch.items()}).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            total += loss.item()
        print(f"epoch {epoch + 1}: loss {total / len(loader):.3f}")

    right = 0
    model.eval()
    with torch.no_grad():
        for batch in torch.utils.data.DataLoader(held_out, batch_size=4, collate_fn=collate):
            shapes.add(batch["input_ids"].shape)
            inputs = {name: tensor.to(options.device) for name, tensor in batch.items()}
            right += (model(**inputs).logits.argmax(1) == inputs["labels"]).sum().item()
    print(f"right on {right} of {len(held_out)} held-out texts")
    print(f"{len(shapes)} different shapes took {torch_limber.metrics().compiles} compiles")


if __name__ == "__main__":
    main()
