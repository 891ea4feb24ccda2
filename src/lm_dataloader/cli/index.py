"""Count the tokens of raw files ahead of time, so that training on them starts at once."""

import argparse

from .encode import add_input_arguments, options_from
from .info import describe
from .terminal import print_fields


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from ..raw.cache import open_raw

    corpus = open_raw(args.inputs, args.tokenizer, args.workers, **options_from(args))
    print_fields(describe(corpus) | ({"index": corpus.index} if hasattr(corpus, "index") else {}))
