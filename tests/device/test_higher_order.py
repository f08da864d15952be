"""Control flow against the Python that it stands for, and flex attention against its formula."""

import math

import pytest
import torch
from support import DEV, assert_like_cpu, counting, noise
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention

import torch_limber

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


def repeated(x, gain):
    start = torch.zeros((), device=x.device), x
    return torch.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, x * gain + 1), start)[1]


def running_sums(x, gain):
    return scan(lambda total, row: (total + row * gain, total + row * gain), gain * 0, x)[1]


#: Each uses `gain` from outside, beside what it has to equal.
FLOWS = {
    "while_loop": (repeated, lambda x, gain: ((x * gain + 1) * gain + 1) * gain + 1),
    "cond": (lambda x, gain: torch.cond(x.sum() < 99, lambda x: x * gain, lambda x: -x, (x,)), torch.mul),
    "cond on the host": (lambda x, gain: torch.cond(torch.tensor(False), lambda: -x, lambda: x * gain), torch.mul),
    "scan": (running_sums, lambda x, gain: (x * gain).cumsum(0)),
    "map": (lambda x, gain: map_rows(lambda row: row * gain, x), torch.mul),
}


def only_on_the_device(function, reference):
    return lambda *args: (reference if args[0].is_cpu else function)(*args)


@pytest.mark.parametrize("name", FLOWS)
def test_control_flow_has_gradients_for_the_tensors_that_it_captures(name):
    assert_like_cpu(only_on_the_device(*FLOWS[name]), noise(4, 3), noise(3, seed=1), grad=True)


@pytest.mark.long
@pytest.mark.parametrize("name", FLOWS)
def test_control_flow_under_compile(name):
    flow, reference = FLOWS[name]
    assert_like_cpu(only_on_the_device(torch.compile(flow), reference), noise(4, 3), noise(3, seed=1), grad=True)


def test_a_loop_carries_a_selection_without_reading_its_size():
    function = only_on_the_device(*FLOWS["while_loop"])
    assert_like_cpu(lambda x: function(x, x.sum()), noise(4, 3) / 9, dynamic=0, grad=True)


@pytest.mark.parametrize("limit", [0, 2])
def test_nested_results_keep_their_structure(limit):
    def flows(x):
        start = 0, {"a": x, "b": [-x]}
        looped = torch.while_loop(
            lambda i, _: i < limit, lambda i, d: (i + 1, {"a": d["b"][0] * 2, "b": [d["a"] + 1]}), start
        )
        return looped, scan(lambda c, row: ((c[1] + row, c[0] * 2), {"y": row * c[0]}), (x[0] + 1, x[1] + 1), x)

    def by_hand(x):
        first, second, ys = x[0] + 1, x[1] + 1, []
        for row in x:
            first, second, ys = second + row, first * 2, [*ys, row * first]
        looped = {"a": (x + 1) * 2, "b": [1 - 2 * x]} if limit else {"a": x, "b": [-x]}
        return (limit, looped), ((first, second), {"y": torch.stack(ys)})

    assert_like_cpu(only_on_the_device(flows, by_hand), noise(3, 2))


def test_cond_under_vmap_takes_a_branch_for_each_row():
    mapped = torch.vmap(lambda row: torch.cond(row.sum() > 0, lambda: row + 1, lambda: row * 2))
    assert_like_cpu(only_on_the_device(mapped, lambda x: torch.where(x.sum(1, True) > 0, x + 1, x * 2)), noise(4, 3))


def test_a_loop_that_changes_what_it_carries_is_refused():
    start = (torch.zeros(2, device=DEV),)
    with pytest.raises(RuntimeError, match="body_fn was given"):
        torch.while_loop(lambda x: True, lambda x: (x, x), start)
    with pytest.raises(RuntimeError, match="boolean scalar"):
        torch.while_loop(lambda x: x < 1, lambda x: (x + 1,), start)


def attend(attention):
    """With grouped heads, a learned bias, documents, a query that sees nothing, and the log-sum-exp."""

    def by_formula(query, key, value, bias):
        key, value = (x.repeat_interleave(2, 1) for x in (key, value))
        q, k = torch.arange(query.size(2))[:, None], torch.arange(key.size(2))
        scores = (query @ key.mT / 4).tanh() + bias[:, q - k] + bias[:, None, k]
        scores = scores.masked_fill(~((q >= k) & (q // 3 == k // 3)), -math.inf)
        return scores.softmax(3) @ value * (q > 0), scores.logsumexp(3)[..., 1:]

    def flexibly(query, key, value, bias):
        def is_seen(b, h, q, k):
            return (q >= k) & (documents[q] == documents[k]) & (q > 0)

        def score_mod(score, b, h, q, k):
            return score.tanh() + bias[h, q - k] + bias[h][k]

        length = query.size(2)
        documents = torch.arange(length, device=DEV) // 3
        mask = create_block_mask(is_seen, None, None, length, length, DEV, BLOCK_SIZE=2)
        result, extra = attention(query, key, value, score_mod, mask, enable_gqa=True, return_aux=AuxRequest(lse=True))
        return result, extra.lse[..., 1:]

    return only_on_the_device(flexibly, by_formula)


def inputs(length):
    return *(noise(2, heads, length, 16, seed=seed) for seed, heads in enumerate((4, 2, 2))), noise(4, 16)


def test_flex_attention_and_its_gradients():
    assert_like_cpu(attend(flex_attention), *inputs(7), grad=True)


@pytest.mark.long
def test_compiled_flex_attention_is_traced_for_all_lengths():
    def traces():
        return [
            line for line in torch_limber.explain().details().splitlines() if line.startswith(("trace", "untraced"))
        ]

    function = attend(torch.compile(flex_attention))
    for length in (7, 9, 11):
        assert_like_cpu(function, *inputs(length), grad=True)
    before = traces()
    assert_like_cpu(function, *inputs(13), grad=True)
    assert traces() == before


@pytest.mark.parametrize("way", ["plain", "captured", pytest.param("left to Python", marks=pytest.mark.long)])
def test_listed_blocks_count_only_under_compile_as_on_the_cpu(way):
    def attention(x, y):
        return flex_attention(x, x, x, block_mask=mask)

    x = noise(1, 1, 4, 16)
    blocks = torch.tensor([[[1, 1]]], dtype=torch.int32), torch.tensor([[[[1, 0], [0, 1]]]], dtype=torch.int32)
    mask = BlockMask.from_kv_blocks(*[listed.to(DEV) for listed in blocks], BLOCK_SIZE=2)
    seen = None if way == "plain" else torch.arange(4)[:, None] // 2 != torch.arange(4) // 2
    other = x.to(DEV).as_subclass(type("Other", (torch.Tensor,), {})) if way == "left to Python" else None
    got = (attention if way == "plain" else torch.compile(attention))(x.to(DEV), other)
    torch.testing.assert_close(got.cpu(), torch.nn.functional.scaled_dot_product_attention(x, x, x, seen))


def test_flex_attention_takes_a_selection_and_follows_autocast_and_the_querys_strides():
    x = noise(9, 2, 16).to(DEV)
    with counting() as counts, torch.autocast(DEV, torch.bfloat16):
        tokens = x[x[:, 0, 0] > 0].transpose(0, 1)[None]
        result = flex_attention(tokens, tokens, tokens)
    assert (counts["size_reads"], result.dtype, result.stride()[1:]) == (0, torch.bfloat16, (16, 32, 1))
    want = torch.nn.functional.scaled_dot_product_attention(*[tokens.cpu().bfloat16()] * 3)
    torch.testing.assert_close(result.cpu(), want, atol=3e-2, rtol=0)
