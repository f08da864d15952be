"""Chooses how a graph runs: which program serves, and what a new one may assume."""
