"""Attention, its masks and its dropout bits."""
