"""What the commands do. These are also the Python API."""
