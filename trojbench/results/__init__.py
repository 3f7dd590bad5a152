"""Per-model records, and the statistics that follow from them."""
