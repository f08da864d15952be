"""Sizes, strides and the facts that follow from them."""

from ._src.layout import Layout

__all__ = ["Layout"]
