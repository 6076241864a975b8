"""Locking and building conda environments and venvs under `storage`."""
