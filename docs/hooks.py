"""What the site adds to the plain Markdown: the docstrings, and pages for the files that lie outside docs/."""

import posixpath
import re
from pathlib import Path

import griffe
from mkdocs.structure.files import File

import lm_dataloader as lmdl
from lm_dataloader.encoding.options import option_groups
from lm_dataloader.records.options import info_of

ROOT = Path(__file__).parents[1]
OUTSIDE = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "examples/*.py", "examples/*.yaml"]
OPTIONS_HEADING = "## Options for raw input\n"
CODE_OR_LINK = re.compile(r"^ *```.*?^ *```|`[^`\n]*`|!?\[([^\]]*)\]\((?!\w+:|#)([^)#\s]+)(#[^)]*)?\)", re.S | re.M)


def place_in_site(path):
    """Where a file of the repository has its page, if it has one."""
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return f"repository/{path.replace('README', 'overview').removesuffix('.md')}.md"


def outside_files():
    return [path.relative_to(ROOT).as_posix() for pattern in OUTSIDE for path in sorted(ROOT.glob(pattern))]


def on_files(files, config):
    for path in outside_files():
        text = (ROOT / path).read_text("utf-8")
        if not path.endswith(".md"):
            text = f"# {path}\n\n````{Path(path).suffix[1:]}\n{text}````\n"
        files.append(File.generated(config, place_in_site(path), content=text))


def on_page_markdown(markdown, page, config, files):
    here = page.file.src_uri
    outside = outside_files()
    source = {place_in_site(path): path for path in outside}.get(here, f"docs/{here}")

    def relink(found):
        if not found[2]:
            return found[0]
        target = posixpath.normpath(posixpath.join(posixpath.dirname(source), found[2]))
        if not target.startswith("docs/") and target not in outside:
            return found[1] if (ROOT / target).exists() else found[0]  # A broken link still fails the build.
        link = posixpath.relpath(place_in_site(target), posixpath.dirname(here) or ".")
        return found[0].replace(f"]({found[2]}", f"]({link}")

    markdown = CODE_OR_LINK.sub(relink, markdown)
    if here == "reference/python.md":
        return "".join(map(with_docstrings, re.split(r"^(?=## )", markdown, flags=re.M)))
    return markdown


def with_docstrings(section):
    """A section of python.md, followed by the docstring of each name in the first column of its table."""
    if section.startswith(OPTIONS_HEADING):
        return section + "\n".join(options()) + "\n\n"
    docstrings = []

    def link(found):
        name = found[1]
        home = lmdl._HOMES.get(name.partition(".")[0])
        path = ".".join(filter(None, ["lm_dataloader", home, name]))
        label = name if home else name.rpartition(".")[2]
        docstrings.append(f"::: {path}\n    options:\n      heading: {name}\n      toc_label: {label}\n\n")
        return f"[`{name}`][{path}]"

    section = re.sub(r"^\| `[^|]*", lambda cell: re.sub(r"`([\w.]+)`", link, cell[0]), section, flags=re.M)
    return section + "\n" + "".join(docstrings)


def options():
    for title, group in option_groups().items():
        yield f"\n### {title}\n"
        for option in group:
            info = info_of(option)
            choices = f"; one of {', '.join(f'`{choice!r}`' for choice in info.choices)}" if info.choices else ""
            yield f"- **`{option.name}`**`={option.default!r}`: {escaped(info.meaning)}{choices}"


def escaped(text):
    """Outside code, a token such as <image> must not be taken for HTML."""
    return re.sub(r"`[^`]*`|<", lambda found: "&lt;" if found[0] == "<" else found[0], text)


class Docstrings(griffe.Extension):
    """Griffe shows a doctest as code only under the plural heading. The options have a section of their own."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            text, heading, example = obj.docstring.value.partition("\nExample:\n")
            text = re.sub(r"`help\(\w+\)`\s+lists\s+them\s+below", "See [their list](#options-for-raw-input)", text)
            obj.docstring.value = escaped(text) + heading.replace("Example", "Examples") + example
