"""What kind of thing a document is, which decides whether it may be cut between rows."""

import numpy as np
from numpy.typing import NDArray

Kinds = NDArray[np.uint8]

# Stores hold these numbers.
TEXT = 0  # It goes on in further rows.
CONVERSATION = 1  # It stays in one row, since an answer needs its prompt.
FURTHER_SAMPLE = 2  # A conversation from the same chat as the document before it. A split keeps them together.
PAIR = 3  # A prompt with its chosen answer, and again with its rejected one. It is never cut or packed.
