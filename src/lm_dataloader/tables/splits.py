"""A dict of splits."""

import os
from functools import partial
from textwrap import indent
from typing import Any

from ..util.extras import require
from . import saved
from .formats import lacking

_ON_EACH = {"map", "filter", "shuffle", "with_format"}
_ON_EACH |= {"rename_column", "rename_columns", "select_columns", "remove_columns"}


class DatasetDict(dict[str, Any]):
    """Tables or streams by name. `map`, `filter`, `tokenize` and the like apply to each."""

    def __getattr__(self, name: str) -> Any:
        if name in ("column_names", "num_rows", "shape"):
            return {split: getattr(data, name) for split, data in self.items()}
        if name in _ON_EACH:
            return partial(self._on_each, name)
        raise lacking(self, name)

    def _on_each(self, method: str, /, *arguments: Any, **options: Any) -> "DatasetDict":
        return DatasetDict({split: getattr(data, method)(*arguments, **options) for split, data in self.items()})

    def tokenize(self, tokenizer: Any, column: str = "text", pair: str | None = None, **options: Any) -> "DatasetDict":
        """One step serves all splits, since loading a tokenizer takes longer than a small split does."""
        from .tokenizing import Tokenize

        return self._on_each("_tokenized", Tokenize(tokenizer, column, pair, **options))

    def __missing__(self, split: object) -> Any:
        raise KeyError(f"There is no split {split!r}. Choose one of {list(self)} first.")

    def __repr__(self) -> str:
        splits = "\n".join(f"{split}: {data}" for split, data in self.items())
        return f"DatasetDict({{\n{indent(splits, '    ')}\n}})"

    def set_format(self, *arguments: Any, **options: Any) -> None:
        for table in self.values():
            table.set_format(*arguments, **options)

    def save_to_disk(self, dataset_dict_path: str | os.PathLike[str]) -> None:
        saved.save({split: table._contents() for split, table in self.items()}, dataset_dict_path)

    def to_datasets(self) -> Any:
        datasets = require("datasets", "to_datasets")
        splits = {split: data.to_datasets() for split, data in self.items()}
        streams = any(isinstance(data, datasets.IterableDataset) for data in splits.values())
        return (datasets.IterableDatasetDict if streams else datasets.DatasetDict)(splits)
