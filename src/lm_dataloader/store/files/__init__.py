"""A store's files, mapped from a disk or fetched from a server."""
