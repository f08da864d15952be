"""Sparse tensors, as PyTorch's own, over this device's dense tensors. The number of entries is a size like any other."""

from . import arithmetic, conversion, embeddings, products, reductions, table

__all__ = ["arithmetic", "conversion", "embeddings", "products", "reductions", "table"]

table.install()
