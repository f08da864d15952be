"""PyTorch's sparse tensors, over this device's dense ones. The number of entries is a size like any other."""

from . import arithmetic, conversion, embeddings, products, reductions, table

__all__ = ["arithmetic", "conversion", "embeddings", "products", "reductions", "table"]

table.install()
