"""Runs on each host, from memory, for as long as the operator's channel is open.

It runs on Python 3.8 with the standard library alone, and imports nothing else of infdeploy's.
"""
