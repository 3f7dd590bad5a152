"""Settings, suites, recipes and the look-up of plugins."""
