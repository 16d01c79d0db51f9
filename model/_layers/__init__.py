"""Blocks, with their forward pass, backward pass and memory plan, and the stack of them."""
