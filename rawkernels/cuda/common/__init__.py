"""Copies, deferred sums, and the structs that several kinds of kernel take."""
