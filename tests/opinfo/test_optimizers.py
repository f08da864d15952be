"""PyTorch's database of optimizers against the CPU: each configuration, in each of its implementations."""

import copy
import functools
import io

import torch
from opinfo import comparing
from opinfo.cases import SEED, conclude, for_each
from opinfo.gaps import OPTIMIZER_GAPS
from support import DEV, noise, strides, to_host

import torch_limber

#: RAdam changes its formula at the sixth.
STEPS = 7
QUICK = {("AdamW", "default"), ("SGD", "errors"), ("Adam", "errors")}
_WAYS = {"default": {}, "loop": {"foreach": False}, "foreach": {"foreach": True}, "fused": {"fused": True}}


def _configurations(entry):
    """Those for CUDA add a tensor for a rate or a beta, and `capturable`, which the CPU does not have."""
    return [given.kwargs for given in entry.optim_inputs_func(device="cuda", dtype=torch.float32)]


def _trained(entry, options, device, dtype, seed):
    """Half way, a new optimizer takes over from a file. One weight has no gradient on the second step."""
    shapes = [(4, 3), (2, 5) if entry.name == "Muon" else (5,)]
    weights = [noise(*shape[::-1], seed=seed, dtype=dtype).t().to(device).requires_grad_() for shape in shapes]
    options = copy.deepcopy(options) | ({"capturable": False} if device == "cpu" and "capturable" in options else {})
    optimizer, gradients = entry.optim_cls(weights, **options), []

    def closure(step):
        for weight in weights:
            target = noise(*weight.shape, seed=seed + step + 1, dtype=dtype).to(device)
            weight.grad = torch.empty_like(weight).copy_(weight.detach() - target)
            weight.grad = weight.grad.to_sparse() if entry.only_supports_sparse_grads else weight.grad
        if step == 1:
            weights[1].grad = None
        return sum(w.grad.abs().square().sum() / 2 for w in weights if w.grad is not None)

    for step in range(2 if entry.step_requires_closure else STEPS):  # with a closure, each is a whole search
        if step == STEPS // 2:
            torch.save(optimizer.state_dict(), file := io.BytesIO())
            optimizer = entry.optim_cls(weights, **options)
            optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        optimizer.step(functools.partial(closure, step))
        # On the CPU, only `foreach` leaves Nesterov's momentum in a gradient.
        gradients += [weights[0].grad] * (not options.get("foreach"))
    return weights, gradients, optimizer.state_dict()["state"]


def _compare(entry, notes, seed, way, dtype=torch.float32):
    for options in _configurations(entry):
        options = options | way
        if isinstance(want := comparing.outcome(_trained, entry, options, "cpu", dtype, seed), type):
            continue
        before = torch_limber.metrics().fallbacks
        got = _trained(entry, options, DEV, dtype, seed)
        notes.calls += 1
        # Muon works in bfloat16.
        tolerance = 2e-3 if entry.name == "Muon" else 1e-5
        torch.testing.assert_close(to_host(got), want, rtol=tolerance, atol=tolerance, msg=f"{options}: {{}}".format)
        assert [*map(strides, comparing.tensors(got))] == [*map(strides, comparing.tensors(want))], options
        assert torch_limber.metrics().fallbacks == before


def _errors(entry, notes, seed):
    def build_and_step(entry, sample):
        weights, gradients, options = sample
        for weight, gradient in zip(comparing.tensors(weights), gradients):
            weight.grad = gradient
        entry.optim_cls(weights, **options).step()

    given = [error.optimizer_error_input for error in entry.optim_error_inputs_func(device="cpu", dtype=torch.float32)]
    samples = []
    for one in given:
        weights = [noise(2, 2).requires_grad_()] if one.params is None else one.params
        gradients = [weight.grad for weight in comparing.tensors(weights)]
        if not any(gradient is not None and gradient.is_sparse for gradient in gradients):
            samples.append((weights, gradients, one.kwargs))
    comparing.compare_refusals(entry, notes, samples, build_and_step)


ASPECTS = {name: functools.partial(_compare, way=way) for name, way in _WAYS.items()}
ASPECTS |= {"complex": functools.partial(_compare, way={}, dtype=torch.complex64), "errors": _errors}


def _aspects(entry):
    has_foreach = "foreach" in entry.supported_impls
    applies = {"loop": has_foreach, "foreach": has_foreach, "fused": "fused" in entry.supported_impls}
    return [aspect for aspect in ASPECTS if (applies | {"complex": entry.supports_complex}).get(aspect, True)]


@for_each({name: _aspects(entry) for name, entry in comparing.OPTIMIZERS.items()}, QUICK, OPTIMIZER_GAPS)
def test_optimizer_behaves_as_on_the_cpu(name, aspect):
    conclude(*comparing.observe(comparing.OPTIMIZERS[name], ASPECTS[aspect], SEED))
