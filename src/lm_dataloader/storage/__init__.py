"""Paths and URLs, the cache, atomic writes and compression."""
