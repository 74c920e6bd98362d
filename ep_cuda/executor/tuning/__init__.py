"""Checks and times the candidates for a product, and remembers the fastest."""
