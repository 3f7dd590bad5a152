"""Analyses of the topological paper."""
