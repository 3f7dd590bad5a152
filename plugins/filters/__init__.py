"""Filters of inputs and of training sets."""
