"""Our format on disk: its reader and writer, and other tools' token files."""
