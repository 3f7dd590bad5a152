"""The statistics behind the tables."""
