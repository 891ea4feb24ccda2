"""Raw files as a corpus, and `open_corpus`, which opens raw and tokenized input alike."""
