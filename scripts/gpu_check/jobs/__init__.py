"""Ordinary framework programs, which know nothing of the shim."""
