"""Searching for triggers by gradient descent."""
