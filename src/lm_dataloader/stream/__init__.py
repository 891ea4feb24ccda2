"""`LMStream`: rows from raw input of any size, with no first pass."""
