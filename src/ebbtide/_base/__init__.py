"""Errors, sizes, files and other small parts that every layer uses."""
