"""The `Corpus` protocol, a batch of documents, views and splits."""
