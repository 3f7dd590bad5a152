"""Jobs, their store and their executors."""
