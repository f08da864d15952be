"""Cuts a graph, keys it, plans its capacities, compiles it, caches it, runs it and counts."""
