"""Files to chunks of records, and chunks to Arrow arrays."""
