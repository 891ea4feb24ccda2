"""Rows to batches: steps, ranks, state, and an adapter for each framework."""
