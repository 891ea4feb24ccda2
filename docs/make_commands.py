"""Writes reference/commands.md from the commands' own help. Run `python docs/make_commands.py` when that changes."""

import argparse
import re
import textwrap
from pathlib import Path

from lm_dataloader.cli.main import make_parser

PAGE = Path(__file__).parent / "reference" / "commands.md"
INTRODUCTION = """<!-- Written by `python docs/make_commands.py` from the commands' help. Edit that, not this. -->

# Commands

This page has what `lm-dataloader COMMAND --help` prints. A store's name may leave out `.lmd`, unless that is also the
name of a folder of raw files.
"""


def as_markdown(text):
    """Flags, and words in angle brackets, become code, so that they are shown as they are typed."""
    pattern = r"`[^`]*`|<[^ >]+>|(?<![\w-])--?[a-z][\w-]*"
    return re.sub(pattern, lambda found: f"`{found[0].strip('`')}`", text)


def spelling(action):
    value = action.metavar or ("{" + ",".join(action.choices) + "}" if action.choices else action.dest.upper())
    value = {0: "", "+": f"{value}...", "*": f"[{value}...]", "?": f"[{value}]"}.get(action.nargs, value)
    return f"{', '.join(action.option_strings)} {value}".strip()


def describe(name, parser, described):
    """The paragraphs about one command. `described` holds the groups of options that the page already has."""
    summary, _, more = parser.description.partition("\n\n")
    positionals = [spelling(action) for action in parser._actions if not action.option_strings]
    usage = parser.usage or " ".join(["%(prog)s", *positionals, "[options]"])
    usage = "\n".join(line.strip() % {"prog": parser.prog} for line in usage.splitlines())
    yield f"## {name}\n\n{as_markdown(summary)}\n\n```text\n" + f"{usage}\n\n{more}".strip() + "\n```"

    groups, shared = {}, {}
    for group in parser._action_groups:
        title = "arguments" if group in (parser._positionals, parser._optionals) else group.title
        for action in group._group_actions:
            if action.dest != "help" and action.help != argparse.SUPPRESS:
                groups.setdefault(title, []).append(action)
    for title, actions in groups.items():
        items = "\n".join(f"- `{spelling(action)}`: {as_markdown(action.help % vars(action))}" for action in actions)
        if title == "arguments":
            yield items
        elif (owner := described.setdefault(items, name)) == name:
            yield f"### {title[0].upper()}{title[1:]}\n\n{items}"
        else:
            shared.setdefault(owner, []).append(title)
    for owner, titles in shared.items():
        yield textwrap.fill(f"It also takes the options of [`{owner}`](#{owner}) for {', '.join(titles)}.", 120)
    if parser.epilog:
        yield textwrap.fill(as_markdown(parser.epilog), 120, break_on_hyphens=False)


def page():
    (commands,) = make_parser()._subparsers._group_actions
    rows = [f"| [`{each.dest}`](#{each.dest}) | {as_markdown(each.help)} |" for each in commands._choices_actions]
    table = "\n".join(["| Command | What it does |", "|---|---|", *rows])
    described = {}
    sections = [part for name, parser in commands.choices.items() for part in describe(name, parser, described)]
    return "\n\n".join([INTRODUCTION.strip(), table, *sections]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8", newline="\n")
