"""Shortens the prompts of an overlong sample, so that its answers stay whole where they can."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from ..chat.loss_weights import SampleTokenizer, Weights
from ..chat.sample import STAND_IN, Chat, Image, Region, Sample
from ..images.placing import Placed, Placer
from ..records.objects import BadRecord
from ..records.skip_log import SkipLog
from ..tokenize.tokenizer import Tokenizer
from ..util.ragged import Ragged
from .options import Options

# Tokenized again with each prompt's number for its weight, a sample shows which tokens are whose. All else gets a
# greater weight, and so wins the tokens that straddle a prompt's edge.
_OTHER = 2.0**24


@dataclass(frozen=True)
class Truncator:
    options: Options
    sample_tokenizer: SampleTokenizer
    placer: Placer | None

    def apply(
        self,
        samples: Sequence[Sample],
        images: Mapping[int, Sequence[Placed]],
        tokens: Ragged,
        weights: Ragged,
        tokenizer: Tokenizer,
        skip_log: SkipLog,
    ) -> tuple[Ragged, Ragged]:
        """A sample that cannot be shortened enough stays as it is, for the dataset's `overlong` rule."""
        if not self.options.truncate_to:
            return tokens, weights
        limits = np.full(len(samples), self.options.truncate_to)
        for number, own_images in images.items():  # Each is still one token.
            limits[number] -= sum(len(image.ids) - 1 for image in own_images)
        keep, edges, sizes = np.ones(len(tokens.ids), bool), tokens.offsets, tokens.sizes.copy()
        for long in np.flatnonzero((sizes > limits) & (limits > 1)).tolist():
            own = slice(edges[long], edges[long + 1])
            numbers = self._prompt_numbers(samples[long], len(images.get(long, ())), tokenizer)
            if len(numbers) == sizes[long]:
                keep[own] = self._tokens_to_keep(numbers, weights.ids[own], int(limits[long]))
                sizes[long] = keep[own].sum()
        if count := int((sizes < tokens.sizes).sum()):
            skip_log.counts["samples_truncated"] += count
        return Ragged(tokens.ids[keep], sizes), Ragged(weights.ids[keep], sizes)

    def _prompt_numbers(self, sample: Sample, images: int, tokenizer: Tokenizer) -> Weights:
        try:
            if images and self.placer:
                passage = self.placer.passage(_numbered(sample), images, SkipLog(False))
            else:
                passage = self.sample_tokenizer.passage(_numbered(sample), SkipLog(False))
        except BadRecord:  # The template does not show where the prompts are.
            return np.empty(0, np.float32)
        if passage.templated or not self.sample_tokenizer.prefix:
            passage = passage._replace(first_weight=passage.weights[0])
        return self.sample_tokenizer.encode([passage], tokenizer).weights.ids

    def _tokens_to_keep(self, numbers: Weights, weights: Weights, limit: int) -> NDArray[np.bool_]:
        """Prompts shrink, longest first, and then the sample loses its end. All stay if that leaves too little."""
        keep, floor = np.ones(len(weights), bool), self.options.truncate_floor
        prompts = [np.flatnonzero(numbers == number) for number in np.unique(numbers) if 0 < number < _OTHER]
        for places in sorted(prompts, key=len, reverse=True):
            if (count := min(int(keep.sum()) - limit, len(places) - floor)) > 0:
                keep[places[:count] if self.options.truncate_keep == "end" else places[-count:]] = False
        last = np.flatnonzero(keep)[limit - 1]
        keep[last + 1 :] = False
        is_image = weights == STAND_IN
        trained = (weights > 0) & ~is_image
        enough = trained[keep].sum() >= min(floor, trained.sum()) and not is_image[last:].any()
        return keep if enough else np.ones(len(weights), bool)


def _numbered(sample: Sample) -> Sample:
    """The same text, with the weight n for the nth prompt or user's turn."""

    def weighted(parts: Sequence[Region | Image], weight: float) -> list[Region | Image]:
        return [
            part if isinstance(part, Image) else part._replace(weight=weight if _is_prompt(part) else _OTHER)
            for part in parts
        ]

    if isinstance(sample, Chat):
        turns = [
            turn._replace(regions=weighted(turn.regions, number if turn.role == "user" else _OTHER), weight=_OTHER)
            for number, turn in enumerate(sample.turns, 1)
        ]
        return sample._replace(turns=turns, weight=_OTHER)
    runs = enumerate(groupby(sample, _is_prompt), 1)
    return [part for number, (_, run) in runs for part in weighted(list(run), number)]


def _is_prompt(part: Region | Image) -> bool:
    return type(part) is Region and not part.weight
