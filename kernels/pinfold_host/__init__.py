"""Serves a kernel from a native process, over any stream of bytes."""
