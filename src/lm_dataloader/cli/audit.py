"""Find duplicates, degenerate repetition and benchmarks' text in a store."""

import json
from argparse import ArgumentParser, Namespace

from ..errors import DataError
from ..records.options import FILE_FORMATS
from .corpora import add_corpus_options, open_from


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("inputs", nargs="+", metavar="STORE", help="stores, token files, or raw input with --tokenizer")
    parser.add_argument(
        "--against",
        nargs="+",
        action="extend",
        metavar="FILES",
        help="evaluation files to search for, or validation stores to find copies of",
    )
    parser.add_argument("--json", action="store_true", help="print JSON, with every hit")
    parser.add_argument("--save", action="store_true", help="add the masks to the store as columns")
    parser.add_argument("--tokenizer", metavar="NAME", help="for raw input, and token files that do not hold their own")
    parser.add_argument("--workers", type=int, metavar="N", help="threads (default: every core)")
    add_corpus_options(parser)
    group = parser.add_argument_group("evaluation files")
    group.add_argument("--fields", nargs="+", action="extend", metavar="KEY", help="to search for (default: all text)")
    group.add_argument("--file-format", choices=FILE_FORMATS, help="the format, where names do not tell it")
    group.add_argument("--split-on", metavar="WHAT", help="divide text files on 'line', 'paragraph' or a separator")
    group.add_argument("--encoding", default="utf-8", help="of JSON, CSV and text files (default: utf-8)")


def run(args: Namespace) -> None:
    from ..audit.report import MASKS
    from ..audit.run import audit
    from ..raw.open import names_raw_files, open_corpus

    if args.tokenizer and not args.save and all(map(names_raw_files, args.inputs)):
        corpus = open_corpus(args.inputs, tokenizer=args.tokenizer, dtype=args.dtype, eod_token=args.eod_token)
    else:
        corpus = open_from(args.inputs, args)
    if args.save:
        _check_replaceable({name for name in MASKS if name in corpus.column_names}, bool(args.against))
    report = audit(
        corpus,
        args.against,
        fields=args.fields,
        file_format=args.file_format,
        split_on=args.split_on,
        encoding=args.encoding,
        tokenizer=args.tokenizer,
        workers=args.workers,
    )
    try:
        print(json.dumps(report.summary() | {"hits": list(report.hits())}, indent=2) if args.json else report)
    finally:  # The columns are wanted even if the report's reader, such as `head`, has gone.
        names = [name for name in MASKS if args.against or name != "contaminated"] if args.save else []
        for name in names:
            corpus.add_column(name, getattr(report, name), overwrite=True)
    if names and not args.json:
        print(f"\nSaved as the columns {', '.join(names)}.")


def _check_replaceable(columns: set[str], is_compared: bool) -> None:
    """Of a store's columns with the masks' names, only those of an earlier audit may be written over."""
    if columns and not columns >= {"duplicate", "repetitive", "clean"}:
        raise DataError(
            f"The store has a column of its own named {min(columns)!r}, which --save would replace. Save the masks"
            " under other names, with lmdl.audit and add_column."
        )
    if "contaminated" in columns and not is_compared:
        raise DataError(
            "The store has the result of an audit with --against, and this one would mark its contaminated documents"
            " clean. Give --against again, or leave out --save."
        )
