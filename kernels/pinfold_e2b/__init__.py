"""Hosts the kernel in an E2B sandbox, beside its code interpreter."""
