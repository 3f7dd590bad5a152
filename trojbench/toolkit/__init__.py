"""What a plugin may call."""
