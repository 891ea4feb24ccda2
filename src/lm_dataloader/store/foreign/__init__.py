"""Other tools' token files, read in place."""
