"""Operators written in terms of others, a file for each family. They run as the operator is recorded."""
