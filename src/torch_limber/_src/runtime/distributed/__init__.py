"""Joins processes, and runs collectives between them."""
