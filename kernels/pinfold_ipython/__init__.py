"""Hosts the kernel inside IPython."""
