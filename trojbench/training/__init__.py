"""Lightning modules for standard and PGD training."""
