"""Recipes, suites and thresholds."""
