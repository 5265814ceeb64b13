"""The file system that lab hosts boot: Debian's root, and the layers over it."""
