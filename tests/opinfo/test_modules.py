"""PyTorch's database of modules against the CPU: results, buffers, the gradients of inputs and parameters, errors."""

import random

import torch
from opinfo import comparing
from opinfo.cases import SEED, conclude, for_each
from opinfo.gaps import MODULE_GAPS
from support import IS_LONG, noise
from torch.nn.modules.lazy import LazyModuleMixin

#: How many of a module's samples share a program, and how many programs there are at most. Only a loss has more.
SAMPLES, ROUNDS = 6, 20 if IS_LONG else 1
QUICK = {"nn.BatchNorm1d", "nn.LazyConvTranspose1d", ("nn.GRUCell", "training"), ("nn.Embedding", "errors")}


def _sample(given, build):
    return build(given.constructor_input), given.forward_input.args, given.forward_input.kwargs


def _samples(entry, seed, is_training):
    def build(options):
        return entry.module_cls(*options.args, **options.kwargs).float().train(is_training)

    torch.manual_seed(seed)
    found = list(
        entry.module_inputs_func(entry, device="cpu", dtype=torch.float32, requires_grad=True, training=is_training)
    )
    random.Random(seed).shuffle(found)
    for given in found:
        if given.forward_input is not None:
            yield _sample(given, build)


def _forward(entry, sample):
    module, args, kwargs = sample
    if isinstance(module, LazyModuleMixin):  # it draws its weights from the device's own stream
        module(*args, **kwargs)
        for parameter in module.parameters():
            parameter.detach().copy_(noise(*parameter.shape))
    return module(*args, **kwargs), list(module.buffers())


def _compare(entry, notes, seed, is_training):
    samples = _samples(entry, seed, is_training)
    for _ in range(ROUNDS):
        comparing.compare(entry, notes, samples, _forward, dims=[None] * SAMPLES)
    assert not notes.fallbacks


def training(entry, notes, seed):
    _compare(entry, notes, seed, is_training=True)


def evaluation(entry, notes, seed):
    _compare(entry, notes, seed, is_training=False)


@torch.no_grad()
def inference(entry, notes, seed):
    """Without gradients, attention and the Transformer's layers take a fast path."""
    _compare(entry, notes, seed, is_training=False)


def errors(entry, notes, seed):
    def build_and_call(entry, sample):
        (args, kwargs), inputs, keywords, device = sample
        return entry.module_cls(*args, **kwargs).to(device)(*inputs, **keywords)

    bad = entry.module_error_inputs_func(entry, device="cpu", dtype=torch.float32, requires_grad=False, training=True)
    given = [error.module_error_input for error in bad if error.module_error_input.forward_input]
    samples = [(*_sample(one, lambda options: (options.args, options.kwargs)), "cpu") for one in given]
    comparing.compare_refusals(entry, notes, samples, build_and_call)


def _aspects(entry):
    modes = ["evaluation", "inference"] * entry.train_and_eval_differ
    return ["training", *modes, *["errors"] * bool(entry.module_error_inputs_func)]


@for_each({name: _aspects(entry) for name, entry in comparing.MODULES.items()}, QUICK, MODULE_GAPS)
def test_module_behaves_as_on_the_cpu(name, aspect):
    conclude(*comparing.observe(comparing.MODULES[name], globals()[aspect], SEED))
