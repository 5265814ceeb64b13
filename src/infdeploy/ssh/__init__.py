"""Fabric connections, and the one channel to each host."""
