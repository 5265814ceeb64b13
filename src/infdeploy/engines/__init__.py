"""Reads from each engine's role what the engine needs: its command, flags, image and GPUs."""
