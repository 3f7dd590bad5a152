"""The parts of `scan`, which asks of one model whether it has a backdoor."""
