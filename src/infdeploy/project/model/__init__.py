"""Defines what the files ask for: a project, with its hosts, services and gateways."""
