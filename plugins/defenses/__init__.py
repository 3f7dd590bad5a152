"""Detectors: one file a method, with shared inversion and probing code beside them."""
