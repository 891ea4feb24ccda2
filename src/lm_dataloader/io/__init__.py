"""Paths and URLs, compression, atomic writes and the cache."""
