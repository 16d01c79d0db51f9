"""Kernels that work row by row: norms, embeddings and losses."""
