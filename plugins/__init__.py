"""The built-in methods. They use the same entry points as any other package."""
