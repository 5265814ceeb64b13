"""Reads how people start servers by hand, and writes it as templates and services. Nothing that is read is run."""
