"""The sides that run other libraries, at the best settings that we know of."""
