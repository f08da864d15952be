"""Adapters for the tools that users bring along."""
