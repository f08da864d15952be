"""`Layout` and memory formats: one implementation for int and symbolic sizes."""

from .layout import Layout

__all__ = ["Layout"]
