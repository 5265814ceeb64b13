"""Runs the real operations against hosts and gateways held in memory, on a clock that only pretends to pass."""
