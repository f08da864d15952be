"""PyTorch's operator database against the CPU."""

import functools

from opinfo import comparing
from opinfo.cases import SEED, conclude, for_each
from opinfo.gaps import GAPS

ASPECTS = ("static", "dynamic", "replayed", "writing", "dtypes", "errors", "device")
QUICK = {
    *("matmul", "addmm", "bmm", "softmax", "log_softmax", "add", "div.floor_rounding", "clamp", "where", "sum", "var"),
    *("argmax", "cumsum", "sort", "cat", "gather", "index_put", "scatter_add", "masked_select", "linalg.solve"),
    *(f"nn.functional.{name}" for name in ("conv2d", "linear", "layer_norm", "cross_entropy", "embedding", "gelu")),
    *("nn.functional.max_pool2d", "nn.functional.scaled_dot_product_attention"),
}


@functools.lru_cache(maxsize=len(ASPECTS))
def observe(name, aspect):
    return comparing.observe(comparing.OPERATORS[name], getattr(comparing, aspect), SEED)


def _aspects(op):
    writes = op.inplace_variant or op.supports_out
    applies = {"replayed": op.supports_autograd, "writing": writes, "errors": op.error_inputs_func}
    return [aspect for aspect in ASPECTS if applies.get(aspect, True)]


@for_each({name: _aspects(op) for name, op in comparing.OPERATORS.items()}, QUICK, GAPS)
def test_operator_behaves_as_on_the_cpu(name, aspect, debugging, record_property):
    def notes_on(aspect):
        debugging("poison" if aspect == "dynamic" else "")
        return observe(name, aspect)

    if aspect == "device":
        (static, _), (dynamic, _) = notes_on("static"), notes_on("dynamic")
        fallbacks = sorted(static.fallbacks | dynamic.fallbacks)
        if static.calls:
            record_property("operator", [name, bool(static.fallbacks), fallbacks, sorted(dynamic.reads)])
        assert not fallbacks
    else:
        conclude(*notes_on(aspect))
