"""What each engine needs, from its role: its command, flags, image and GPUs."""
