"""Forms of trigger that several attacks use."""
