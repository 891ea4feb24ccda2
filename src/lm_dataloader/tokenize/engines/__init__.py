"""Faster ways to run a tokenizer, each checked against the reference."""
