"""The training loop, its folder and its ranks."""
