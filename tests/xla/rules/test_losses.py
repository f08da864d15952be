"""Losses and embeddings against the CPU, on batches whose size depends on data."""

import pytest
import torch
import torch.nn.functional as F
from support import DEV, assert_like_cpu, noise

SCORES, LABELS = noise(6, 4, dtype=torch.float64), torch.tensor([1, 0, 3, 2, 2, 0])


def weights(x):
    return torch.arange(1, 5, dtype=x.dtype, device=x.device)


def bags(table, rows, mode):
    offsets = torch.tensor([0, 2, 2, 5], device=rows.device)
    return F.embedding_bag(rows, table, offsets, mode=mode, padding_idx=3)


LOSSES = {
    "cross_entropy": lambda x, t: F.cross_entropy(x, t, weights(x), ignore_index=2),
    "label_smoothing": lambda x, t: F.cross_entropy(x, t, label_smoothing=0.1),
    "soft_labels": lambda x, t: F.cross_entropy(x, x.cos().softmax(1)),
    "labels_of_a_sequence": lambda x, t: F.cross_entropy(torch.stack([x, x.sin()], 2), torch.stack([t, t], 1)),
    "differences": lambda x, t: (F.mse_loss(x, x.sin()), F.smooth_l1_loss(x, -x, beta=0.5), F.huber_loss(x, -x)),
    "logits": lambda x, t: F.binary_cross_entropy_with_logits(x, x.cos().abs(), weights(x), pos_weight=weights(x)),
    "probabilities": lambda x, t: F.binary_cross_entropy(x.sigmoid(), F.one_hot(t, 4).to(x.dtype)),
    "margins": lambda x, t: F.multi_margin_loss(x, t, 2, weight=weights(x)),
    "label_sets": lambda x, t: F.multilabel_margin_loss(x, torch.stack([t, t - 1, t, t], 1)),
    "pair_distances": lambda x, t: F.pdist(x),
    "embedding": lambda x, t: F.embedding(t, x, padding_idx=1, scale_grad_by_freq=True),
    "bag_means": lambda x, t: bags(x, t, "mean"),
    "bag_maxima": lambda x, t: bags(x, t, "max"),
    "one_hot": lambda x, t: F.one_hot(t).sum(1)[:, None] * x,
}


@pytest.mark.parametrize("name", LOSSES)
def test_values_and_gradients_need_no_read(name, poison):
    reads = int(name in ("embedding", "bag_means", "bag_maxima"))  # padding_idx is checked against the table's size
    reads += name in ("soft_labels", "differences") and torch.__version__ < "2.13"  # its C++ asks for plain sizes
    assert_like_cpu(LOSSES[name], SCORES, LABELS, dynamic=0, grad=True, reads=reads)


def test_max_norm_rescales_the_rows_that_are_used(poison):
    assert_like_cpu(lambda table, rows: (F.embedding(rows, table, max_norm=1.0), table), SCORES, LABELS)


@pytest.mark.parametrize(
    ("kind", "bad"),
    [
        (IndexError, lambda x, t: F.cross_entropy(x, t + 1)),
        (IndexError, lambda x, t: F.embedding(t - 1, x)),
        (RuntimeError, lambda x, t: F.one_hot(t, 3)),
        (RuntimeError, lambda x, t: F.multi_margin_loss(x, t + 1)),
        (RuntimeError, lambda x, t: F.binary_cross_entropy(x, x.sigmoid())),
        (RuntimeError, lambda x, t: bags(x, t + 4, "max")),
    ],
)
def test_bad_values_are_refused(kind, bad):
    for device in ("cpu", DEV):
        with pytest.raises(kind):
            bad(SCORES.to(device), LABELS.to(device)).cpu()


@pytest.mark.parametrize("targets", [[[1, 1, 2], [3, 0, 0], [2, 2, 2], [0, 0, 0]], [1, 1, 2, 3, 2, 2, 2]])
def test_ctc_with_repeated_empty_and_impossible_targets(targets, poison):
    def loss(x, targets):
        lengths = [6, 3, 4, 2], [3, 1, 3, 0]
        return F.ctc_loss(x.log_softmax(2), targets, *lengths, reduction="none", zero_infinity=True)

    assert_like_cpu(loss, noise(6, 4, 5, dtype=torch.float64), torch.tensor(targets), grad=True)


@pytest.mark.parametrize("on_host", [(False, True, True), (True, False, True)])
def test_ctc_takes_targets_and_lengths_from_the_cpu_as_cuda_does(on_host):
    def loss(x):
        given = [torch.tensor(n, device="cpu" if stays else x.device) for n, stays in zip(lists, on_host)]
        return F.ctc_loss(x.log_softmax(2), *given)

    lists = [[1, 2], [3, 0]], [6, 4], [2, 1]
    assert_like_cpu(loss, noise(6, 2, 5, dtype=torch.float64), grad=True)
