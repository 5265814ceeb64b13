"""Reads files, as people save them, into values that remember their file and line."""
