"""Model detectors."""
