"""Data sets that can be chosen by name."""
