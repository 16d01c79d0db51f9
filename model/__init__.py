"""Layers, models and optimizers on any back end."""
