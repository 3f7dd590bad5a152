"""multiprobe's searches and measurements."""
