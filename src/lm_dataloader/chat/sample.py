"""What a fine-tuning record says, whatever its layout."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

ASSISTANT = "assistant"
IS_IMAGE = "is_image"  # The flag of the token that stands in for an image.


class Region(NamedTuple):
    """Some text, and the loss weight of its tokens. Special-token text in it stays text."""

    text: str
    weight: float


class Markup(Region):
    """A region of our own making, such as a separator. Special-token text in it is that token."""


@dataclass(frozen=True)
class Image:
    """A region that holds an image. Its positions are never trained."""

    source: Any  # A path within `image_dir`, a file's bytes, or a mapping with `bytes` or `path`.
    text: ClassVar[str] = ""
    weight: ClassVar[float] = 0.0


class Document(list[Region | Image]):
    """Regions of pretraining text. Special tokens are read as in plain text, and the first token keeps its weight."""


class Pair(list[Region | Image]):
    """Regions of a prompt and its completion, which are never cut between rows."""


class Turn(NamedTuple):
    role: str
    regions: Sequence[Region | Image]
    weight: float  # Of what a template writes for a reply besides its regions: reasoning, calls and the end token.
    fields: Mapping[str, Any] = {}  # All else that the template is given: tool_calls, reasoning_content, name.
    in_parts: bool = False  # Whether the regions go as a list, to a template that takes one.


def untrained(turn: Turn) -> Turn:
    return turn._replace(regions=[Region(one.text, 0.0) if one.weight else one for one in turn.regions], weight=0.0)


class Chat(NamedTuple):
    turns: Sequence[Turn]
    variables: Mapping[str, Any] = {}  # For the template: tools, documents, enable_thinking.
    weight: float = 0.0  # Of the template's own text outside replies.
    image_token: str = ""  # What the template writes for an image.


# Regions alone are joined with no template, between the tokenizer's own start and the end token.
Sample = Chat | Sequence[Region | Image]


def regions_of(sample: Sample) -> Sequence[Region | Image]:
    return [region for turn in sample.turns for region in turn.regions] if isinstance(sample, Chat) else sample


def with_regions(sample: Sample, change: Callable[[Sequence[Region | Image]], Sequence[Region | Image]]) -> Sample:
    """The sample with the regions of each turn changed, in order."""
    if isinstance(sample, Chat):
        return sample._replace(turns=[turn._replace(regions=change(turn.regions)) for turn in sample.turns])
    return change(sample)


class Passage(NamedTuple):
    """A sample as the text to tokenize, in pieces of one weight each."""

    texts: Sequence[str]
    weights: Sequence[float]
    quoted: Sequence[int] = ()  # Where a special token's text starts that is to stay text, in characters.
    templated: bool = True  # If not, its tokens still need the tokenizer's start and the end token.
    first_weight: float = 0.0  # Nothing predicts a conversation's first token.
    # By name, a boolean for each piece. Each becomes a token column, true for the tokens that touch such a piece.
    flags: Mapping[str, Sequence[bool]] = {}
