"""Files as people save them, read into values that remember their file and line."""
