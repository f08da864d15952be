"""The entries of the operator database that do not lower for a platform. docs/accelerators.md gives the causes."""

UNLOWERED = {"cuda": {"chalf"}, "tpu": {"chalf", "hash_tensor", "linalg.eig", "linalg.eigvals"}}
