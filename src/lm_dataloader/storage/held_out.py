"""The words that name splits, and the check that keeps held-out files apart from training files.

Only the names below a given folder count: the folders above it say nothing about the data.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ..errors import DataError
from .compression import COMPRESSIONS
from .listing import names_within

# Each word, and the split that it names. The held-out ones are in the order in which evaluation prefers them.
SPLIT_WORDS = {
    "train": "train",
    "training": "train",
    "val": "validation",
    "validation": "validation",
    "valid": "validation",
    "eval": "test",
    "dev": "validation",
    "test": "test",
    "holdout": "holdout",
    "heldout": "holdout",
    "evaluation": "test",
    "testing": "test",
}
TRAINING_WORDS = tuple(word for word, split in SPLIT_WORDS.items() if split == "train")
HELD_OUT_WORDS = tuple(word for word, split in SPLIT_WORDS.items() if split != "train")

# These name a split only where the entry beside them is named for training: `tests.jsonl` may be a subject.
_HELD_OUT_BESIDE_TRAINING = {"tests", "evals", "devtest", "testdev", "testa", "testb", "newstest", "minival", "tst"}
_SHORT_FOR_TRAINING = ("trn",)
_HELD_OUT_STEMS = {word[:4] for word in (*HELD_OUT_WORDS, *_HELD_OUT_BESIDE_TRAINING)}
_SPLIT_STEM = re.compile("|".join([*sorted(_HELD_OUT_STEMS), *TRAINING_WORDS, *_SHORT_FOR_TRAINING]))
_MAX_SUBJECTS = 64
_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z])")
_NO_LETTERS = re.compile(r"[\W\d_]+")
_HOST = re.compile(r"\b(?:dev|test)\.(?:[a-z0-9-]+\.)*(?:to|com|org|net|io)(?![a-z])")
_JOINED = re.compile(rf"\b({'|'.join(SPLIT_WORDS)})(?:set|data)\b")
_FILLER = {"of", "part", "shard", "split", "set", "data"}
_RECORDS = re.compile(r"\.(jsonl?|ndjson|parquet|pq|arrow|feather|ipc|[ct]sv|tar|tgz|zip|lmd|bin|ds|npy)")
_SOURCE_CODE = re.compile(
    r"\.(py[ix]?|ipynb|[ch](pp|xx)?|cc|cu|cs|go|rs|java|kt|scala|swift|m?[jt]sx?|vue|rb|php|lua|jl|r|hs|exs?|dart"
    r"|sh|sql|html?|s?css|ya?ml|toml|cfg|ini|md|rst|tex)"
)
_MARKUP = (".md", ".rst", ".tex", ".html", ".htm")
_BARE_SPLIT = re.compile(
    r"(?P<folder>(?:.*?/)??)(?P<word>train|val|valid|validation|dev|test)(?:/|\.\w+$)", re.IGNORECASE
)


class MixedSplits(DataError):
    """Training and held-out data would be one corpus."""


class Mixture(NamedTuple):
    """One file of each kind, or None where there is no such file."""

    training: str | None
    held_out: str | None


class _Name(NamedTuple):
    """What the name of one file or folder says."""

    split_words: list[str]
    other_words: tuple[str, ...]
    is_title: bool  # Plain text is often named for its subject, as `Turing_test.txt` is.

    @property
    def is_training(self) -> bool:
        only_training = bool(self.split_words) and set(self.split_words) <= set(TRAINING_WORDS)
        return only_training and not (self.is_title and self.other_words)


def without_hosts(name: str) -> str:
    """`name` without the likes of `dev.to`, which name a site that was crawled."""
    return _HOST.sub("", name)


def check_splits(found: Sequence[tuple[str, Sequence[str]]]) -> None:
    """Refuse to join held-out files with others, unless the user named them.

    `found` has each path, folder or glob that the user gave, with the paths that it led to.
    """
    mixtures = [(given, mixture_of(names_within(given, paths))) for given, paths in found if list(paths) != [given]]
    for given, mixture in mixtures:
        refuse_mixture(given, mixture, f"Choose files with a glob, such as {_glob_for(given, mixture)}, or a list.")
    for given, mixture in mixtures:
        if mixture.held_out and not _asks_for_held_out(given):
            all_held_out = {name for name, other in mixtures if other.held_out}
            others = (name for name, _ in found if name not in all_held_out and not _asks_for_held_out(name))
            if other_name := next(others, None):
                both = Mixture(other_name, f"{mixture.held_out} (in {given})")
                refuse_mixture("The list", both, "Leave it out, or name the file itself.")


def refuse_mixture(where: str, mixture: Mixture, remedy: str) -> None:
    if mixture.training and mixture.held_out:
        raise MixedSplits(
            f"{where} has both {mixture.training} and {mixture.held_out}, and one corpus of them would train on"
            f" held-out data. {remedy}"
        )


def _glob_for(given: str, mixture: Mixture) -> str:
    folder = re.split(r"/?[^/]*[*?\[]", given)[0].rstrip("/") or "."
    path = re.sub("[0-9]+", "*", mixture.training or "")
    if training := re.match(r"(.*/)?[^/]*?(train)", path, re.IGNORECASE):
        return f"{folder}/{training[1] or ''}*{training[2]}*"
    return f"{folder}/{path}"


def _asks_for_held_out(given: str) -> bool:
    last_names = re.sub(r"/\*[^/]*$", "", given.rstrip("/")).rpartition("/")[2] + " " + posixpath.basename(given)
    return not set(_words(last_names)).isdisjoint(HELD_OUT_WORDS)


def mixture_of(names: Collection[str]) -> Mixture:
    """Examples of the training and held-out files among these relative paths."""
    if divided := _divided_markup(names):
        return divided
    mixture = _in_folder(names, is_source_tree=False)
    if not mixture.held_out:
        return mixture
    source_files = sum(_SOURCE_CODE.fullmatch(_stem_and_suffix(name)[1]) is not None for name in names)
    return _in_folder(names, is_source_tree=True) if 2 * source_files > len(names) else mixture


def _divided_markup(names: Collection[str]) -> Mixture | None:
    """Markdown and the like, with no code among it, is data wherever a `train` lies beside a `test` or a `val`."""
    training: dict[str, str] = {}
    held_out: dict[str, str] = {}
    for name in names:
        if name.lower().endswith(_MARKUP) and (match := _BARE_SPLIT.match(name)):
            (training if match["word"].lower() == "train" else held_out).setdefault(match["folder"], name)
    if not (folders := training.keys() & held_out.keys()):
        return None
    suffixes = {_stem_and_suffix(name)[1] for name in names}.difference(_MARKUP)
    if any(map(_SOURCE_CODE.fullmatch, suffixes)):
        return None
    return Mixture(training[min(folders)], held_out[min(folders)])


def _in_folder(paths: Collection[str], is_source_tree: bool) -> Mixture:
    """A folder's entry is held out if its name says so, or if everything in it is."""
    text = "\n".join(paths).lower()
    if not any(stem in text for stem in _HELD_OUT_STEMS):  # Far quicker than parsing each name.
        return Mixture(next(iter(paths), None), None)
    entries: dict[str, list[str]] = defaultdict(list)
    for path in paths:
        entry, slash, rest = path.partition("/")
        entries[entry + slash].append(rest)
    names = _parse_all(entries)
    held_out = _held_out(names)
    if is_source_tree and len(entries) > 1:
        # Code has tests everywhere. It is divided only where a `train` lies at the top.
        trained = (entry + entries[entry][0] for entry, name in names.items() if name.is_training)
        held = (entry + entries[entry][0] for entry in entries if entry in held_out)
        if training := next(trained, None):
            return Mixture(training, next(held, None))
        return Mixture(next(iter(paths)), None)
    held_out |= _held_out_beside_training(names)
    training = held_example = None
    for entry in sorted(entries, key=lambda entry: not names[entry].is_training):
        inside = _in_folder(entries[entry], is_source_tree) if entry.endswith("/") else None
        if inside and inside.training and inside.held_out:
            return Mixture(entry + inside.training, entry + inside.held_out)
        if entry in held_out or (inside and inside.held_out):
            held_example = held_example or entry + entries[entry][0]
        else:
            training = training or entry + entries[entry][0]
    return Mixture(training, held_example)


def _held_out(names: dict[str, _Name]) -> set[str]:
    """Those of one folder's entries whose names say that they are held out."""
    suspects = {
        entry: name for entry, name in names.items() if name.split_words and name.split_words[-1] in HELD_OUT_WORDS
    }
    others = [name for entry, name in names.items() if entry not in suspects]
    subjects = {name.other_words for name in others}
    beside_training = any(name.is_training for name in others)

    def is_held_out(name: _Name) -> bool:
        if beside_training or name.other_words in subjects:  # As `web_val` is beside `web`.
            return True
        if not set(name.split_words).isdisjoint(TRAINING_WORDS):
            return False
        # `game_dev.jsonl` and `Turing_test.txt` name subjects, but `dev.jsonl` and `test.txt` do not.
        return not name.other_words or not (name.is_title or name.split_words == ["dev"])

    return {entry for entry, name in suspects.items() if is_held_out(name)}


def _held_out_beside_training(names: dict[str, _Name]) -> set[str]:
    """The entries with a rarer name for a split, such as `devtest` beside `train`."""
    if not any(name.is_training or name.other_words == _SHORT_FOR_TRAINING for name in names.values()):
        return set()
    return {
        entry
        for entry, name in names.items()
        if not name.is_training and not _HELD_OUT_BESIDE_TRAINING.isdisjoint(name.other_words)
    }


def _parse_all(entries: Collection[str]) -> dict[str, _Name]:
    """Parsing is slow, and matters only for names with a split word, or with the subject of such a name."""
    parsed = {entry: _parse(entry) for entry in entries if _SPLIT_STEM.search(entry.lower())}
    subjects = {max(name.other_words, key=len, default="") for name in parsed.values() if name.split_words}
    if len(subjects) > _MAX_SUBJECTS:
        return {entry: parsed.get(entry) or _parse(entry) for entry in entries}
    subject = re.compile("|".join(map(re.escape, subjects)))
    unrelated = _Name([], ("",), is_title=False)
    return {
        entry: parsed.get(entry) or (_parse(entry) if subjects and subject.search(entry.lower()) else unrelated)
        for entry in entries
    }


def _parse(entry: str) -> _Name:
    is_folder = entry.endswith("/")
    stem, suffix = (entry, "") if is_folder else _stem_and_suffix(entry)
    if _SOURCE_CODE.fullmatch(suffix):
        return _Name([], (entry,), is_title=True)
    holds_records = is_folder or _RECORDS.fullmatch(suffix) is not None
    words = _words(stem if holds_records or suffix in (".txt", ".text") else stem + suffix)  # As in `corpus.dev`.
    split_words = [word for word in words if word in SPLIT_WORDS]
    other_words = tuple(word for word in words if word not in SPLIT_WORDS and word not in _FILLER)
    ends_in_jargon = bool(words) and words[-1] in ("val", "valid", "eval", "holdout", "heldout")
    return _Name(split_words, other_words, is_title=not (holds_records or ends_in_jargon))


def _stem_and_suffix(name: str) -> tuple[str, str]:
    stem, dot, suffix = name.rpartition(".")
    if dot + suffix.lower() in COMPRESSIONS:
        return _stem_and_suffix(stem)
    return (stem, dot + suffix.lower()) if dot else (name, "")


def _words(name: str) -> list[str]:
    """`webVal-01`, `web_valset` and `WEB.VAL` all give "web" and "val"."""
    spaced = _NO_LETTERS.sub(" ", without_hosts(_WORD_START.sub(" ", name).lower()))
    return _JOINED.sub(r"\1", spaced.replace("held out", "heldout").replace("hold out", "holdout")).split()
