"""Jobs, their store and their scheduling. Nothing here knows about backdoors."""
