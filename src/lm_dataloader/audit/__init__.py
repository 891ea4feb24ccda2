"""Checks of a corpus before a run: duplicates, repetition and contamination."""
