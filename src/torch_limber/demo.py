"""Trains a small masked language model on the text of Python's documentation, on limber and then on the CPU.

A batch is as long as its longest sentence, and the output layer sees only the words that were hidden, so nearly
every step has new shapes. Nothing in the model or the loop knows about that.
"""

import argparse
import collections
import re
from collections.abc import Sequence
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

import torch_limber

PADDING, HIDDEN, RARE = range(3)
VOCABULARY = 1500
SENTENCES_PER_BATCH = 24


class Batch(NamedTuple):
    words: Tensor
    #: Which of them the model has to guess.
    hidden: Tensor


class Model(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, width, padding_idx=PADDING)
        # A convolution gives the order of the words, which attention alone would take much longer to learn.
        self.neighbours = nn.Conv1d(width, width, kernel_size=5, padding=2)
        self.attend = nn.TransformerEncoderLayer(width, 4, 2 * width, dropout=0.0, batch_first=True, norm_first=True)
        self.guess = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, VOCABULARY))

    def forward(self, batch: Batch) -> Tensor:
        words, hidden = (tensor.to(self.embed.weight.device) for tensor in batch)
        states = self.neighbours(self.embed(words.masked_fill(hidden, HIDDEN)).mT).mT
        states = self.attend(states, src_key_padding_mask=words == PADDING)
        return F.cross_entropy(self.guess(states[hidden]), words[hidden])


def read_sentences() -> list[Tensor]:
    """Each distinct sentence of 6 to 48 words, as the numbers of its words."""
    pieces = re.split(r"(?<=[.:])\s|\n\n", "\n\n".join(topics.values()).lower())
    distinct = dict.fromkeys(tuple(re.findall(r"\w+|[,.:;()]", piece)) for piece in pieces)
    sentences = [words for words in distinct if 6 <= len(words) <= 48]
    common = collections.Counter(word for words in sentences for word in words).most_common(VOCABULARY - RARE - 1)
    numbers = {word: number for number, (word, _) in enumerate(common, RARE + 1)}
    return [torch.tensor([numbers.get(word, RARE) for word in words]) for words in sentences]


def draw_batch(sentences: Sequence[Tensor]) -> Batch:
    chosen = [sentences[i] for i in torch.randperm(len(sentences))[:SENTENCES_PER_BATCH].tolist()]
    words = nn.utils.rnn.pad_sequence(chosen, batch_first=True, padding_value=PADDING)
    return Batch(words, (torch.rand(words.shape) < 0.2) & (words != PADDING))


def train(device: str, batches: Sequence[Batch], held_out: Sequence[Batch]) -> float:
    """Returns the loss on the held-out batches."""
    torch.manual_seed(0)
    model = Model().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    for batch in (progress := tqdm(batches, desc=f"{device:>6}", unit="step")):
        optimizer.zero_grad()
        loss = model(batch)
        loss.backward()
        optimizer.step()
        schedule.step()
        progress.set_postfix_str(f"loss {loss.item():.2f}", refresh=False)
    with torch.no_grad():
        return sum(model(batch).item() for batch in held_out) / len(held_out)


def loss_without_context(sentences: Sequence[Tensor], held_out: Sequence[Batch]) -> float:
    """The loss of a guess from how common each word is, which a model has to beat to have learned anything."""
    counts = torch.cat(list(sentences)).bincount(minlength=VOCABULARY) + 1
    surprise = -(counts / counts.sum()).log()
    return sum(surprise[words[hidden]].mean().item() for words, hidden in held_out) / len(held_out)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m torch_limber.demo", description=__doc__)
    parser.add_argument("--steps", type=int, default=1200, help="how many batches to train on (default %(default)s)")
    steps = parser.parse_args(arguments).steps
    if steps < 1:
        parser.error("--steps must be at least 1")

    torch.manual_seed(0)
    sentences = read_sentences()
    seen, unseen = [sentence for i, sentence in enumerate(sentences) if i % 10], sentences[::10]
    batches, held_out = [draw_batch(seen) for _ in range(steps)], [draw_batch(unseen) for _ in range(20)]
    print(f"limber runs on: {torch.limber.get_device_name()}")  # type: ignore[attr-defined]
    print(f"Learning to fill in hidden words, from {len(seen):,} sentences of Python's documentation.", flush=True)

    torch_limber.reset_metrics()
    on_limber, on_cpu = train("limber", batches, held_out), train("cpu", batches, held_out)
    metrics, waited = torch_limber.metrics(), torch_limber.explain().seconds["compiling"]
    shapes = {(words.shape, int(hidden.sum())) for words, hidden in batches + held_out}
    print(
        f"\nLoss on unseen sentences   limber {on_limber:.3f}   CPU {on_cpu:.3f}"
        f"   (word frequencies alone give {loss_without_context(seen, held_out):.3f})"
        f"\nDifferent shapes met       {len(shapes)}   (pairs of a batch's length and its number of hidden words)"
        f"\nWaiting for the compiler   {waited:.1f} s   (a second run finds its programs on disk)"
        f"\nSizes read by the host     {metrics.size_reads}"
        f"\nOperators run on the CPU   {sum(metrics.fallbacks.values())}"
    )


if __name__ == "__main__":
    main()
