"""Tokenize files into a store."""

import argparse
import time
from dataclasses import fields
from typing import Any

from ..encoding.options import Options
from ..util.reports import counts_log
from .corpora import add_list_option, check_listed_files
from .info import describe
from .terminal import print_fields

_OPTIONS = [option for option in fields(Options) if option.metadata]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", metavar="OUT", help="the store to write, as in web.lmd")
    parser.add_argument("--overwrite", action="store_true", help="replace the store that is there")
    parser.add_argument("--executor", choices=("local", "ray"), default="local", help="'ray' runs on a Ray cluster")
    parser.add_argument("--parts", type=int, metavar="N", help="how many parts Ray writes (default: by size and cores)")
    parser.add_argument("--shard", type=_shard, metavar="I/N", help="write only part I of N, counting from 0")
    parser.add_argument("--config", metavar="YAML", help="take the input, tokenizer and options from this file")
    parser.add_argument("--section", default="train_input", help="the config's section (default: train_input)")
    add_input_arguments(parser, nargs="*")
    add_list_option(parser)
    parser.set_defaults(usage_error=parser.error)


def _shard(text: str) -> tuple[int, int]:
    number, _, count = text.partition("/")
    if not (number.isdecimal() and count.isdecimal()):
        raise argparse.ArgumentTypeError("give two numbers, as in 0/8")
    return int(number), int(count)


def add_input_arguments(parser: argparse.ArgumentParser, nargs: str = "+") -> None:
    parser.add_argument("inputs", nargs=nargs, metavar="INPUT", help="files, folders or quoted globs")
    parser.add_argument("--tokenizer", metavar="NAME", help="a Hub name, a folder, a file, or 'bytes'")
    parser.add_argument("--workers", type=int, metavar="N", help="threads (default: every core)")
    for option in _OPTIONS:
        extra = dict(option.metadata)
        if option.type in (bool, bool | None):
            extra["action"] = "store_true" if option.default is False else argparse.BooleanOptionalAction
        parser.add_argument(f"--{option.name.replace('_', '-')}", default=option.default, **extra)


def options_from(args: argparse.Namespace) -> dict[str, Any]:
    options = {option.name: getattr(args, option.name) for option in _OPTIONS}
    for name in ("split_on", "delimiter"):  # A shell makes these two hard to type.
        if options[name]:
            options[name] = options[name].replace(r"\n", "\n").replace(r"\t", "\t")
    return options


def _run_config(args: argparse.Namespace) -> None:
    from ..cerebras.load import encode_config

    unset: dict[str, Any] = {option.name: option.default for option in _OPTIONS} | {"tokenizer": None, "inputs": []}
    unset |= {"executor": "local", "parts": None, "shard": None, "skip_bad": args.skip_bad}
    if given := [name for name, default in unset.items() if getattr(args, name) != default]:
        args.usage_error(f"--config does not go with {', '.join(given)}")
    options = {"workers": args.workers, "overwrite": args.overwrite, "skip_bad": args.skip_bad}
    for store in encode_config(args.config, args.section, args.output, **options):
        print_fields(describe(store))


def run(args: argparse.Namespace) -> None:
    from ..encoding.encode import encode

    if args.config:
        return _run_config(args)
    if not (args.inputs and args.output) or args.section != "train_input":
        args.usage_error("give INPUT and -o/--output, or --config with its --section")
    counts_log.disabled = args.executor == "local"  # A store's summary has them.
    check_listed_files(args.inputs, args)
    start = time.perf_counter()
    store = encode(
        args.inputs,
        args.output,
        tokenizer=args.tokenizer,
        workers=args.workers,
        overwrite=args.overwrite,
        executor=args.executor,
        parts=args.parts,
        shard=args.shard,
        **options_from(args),
    )
    # Describing takes every document's length, which is too much for what a cluster writes.
    totals: dict[str, object] = {"documents": len(store), "tokens": store.num_tokens}
    print_fields(
        (describe(store) if args.executor == "local" else totals) | {"time": f"{time.perf_counter() - start:.1f} s"}
    )
