"""Hosts the kernel in a confined process. `src/backend/local` is the other side."""
