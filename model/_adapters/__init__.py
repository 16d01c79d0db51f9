"""What the PyTorch and JAX adapters share."""
