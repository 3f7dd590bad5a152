"""Timings and peak memory. Run `python -m benchmarks --help` from the checkout, on an idle machine."""
