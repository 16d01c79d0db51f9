"""Optimizers, over a table of tensors."""
