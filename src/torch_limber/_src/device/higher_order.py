"""Control flow and flex attention."""

from ..operators.flex_attention import flex_attention
from ..record.naming import NAME
from ..record.tensor import LimberTensor
from ..torch_internals import higher_order
from . import autocast

higher_order.serve(LimberTensor, {"flex_attention": flex_attention}, {"flex_attention": autocast.attend})
higher_order.allow_flex_attention(NAME)
