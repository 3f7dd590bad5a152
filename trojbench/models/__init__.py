"""Architectures and checkpoint loading."""
