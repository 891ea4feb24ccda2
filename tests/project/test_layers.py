"""Imports run one way, in the order of the table in docs/architecture.md."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCE = ROOT / "src" / "lm_dataloader"


def test_each_package_imports_only_from_those_above_it():
    table = (ROOT / "docs" / "architecture.md").read_text("utf-8").partition("## Packages")[2]
    layers = [
        name for line in table.splitlines() for name in re.findall(r"`(\w+)(?:/|\.py)`", line.partition(" | ")[0])
    ]
    imports = set()
    for file in SOURCE.rglob("*.py"):
        parts = file.relative_to(SOURCE).with_suffix("").parts
        for node in ast.walk(ast.parse(file.read_text("utf-8"))) if parts != ("__init__",) else ():
            if isinstance(node, ast.ImportFrom) and node.level == len(parts):
                names = [node.module] if node.module else [alias.name for alias in node.names]
                imports |= {(parts, name.split(".")[0]) for name in names if not name.startswith("__")}
    assert imports and not [(parts, name) for parts, name in imports if layers.index(name) > layers.index(parts[0])]
