"""One trojbench plugin of each kind, a file for each. Copy this package to start your own."""
