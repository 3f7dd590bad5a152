"""The jobs of a benchmark."""
