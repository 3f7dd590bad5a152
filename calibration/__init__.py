"""Trains models as people ordinarily do, scans them, and sets the default detector's threshold."""
