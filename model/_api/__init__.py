"""The public models, with loading, saving and profiling."""
