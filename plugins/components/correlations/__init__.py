"""Neuron correlations and their topology."""
