"""The benchmark: `python -m bench`. See docs/benchmarks.md."""
