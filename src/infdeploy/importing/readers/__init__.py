"""Reads launches from Compose files, units, `docker run` lines, scripts and running servers."""
