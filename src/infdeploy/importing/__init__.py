"""Reads how people start servers by hand, and says the same as templates and services. Nothing that is read is run."""
