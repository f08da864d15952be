"""The entries of the operator database that do not lower for a platform. docs/accelerators.md gives the causes."""

UNLOWERED = {"cuda": set(), "tpu": {"hash_tensor", "linalg.eig", "linalg.eigvals"}}
