"""Records plus a tokenizer make documents, and a job writes them to a store."""
