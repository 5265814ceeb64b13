"""Holds the procedure of each command, in a file named after it. `infdeploy.__all__` names those that are public."""
