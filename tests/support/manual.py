"""The README and the pages under docs/, as a Markdown parser sees them."""

import functools
import re
import shlex
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
INDEX = ROOT / "docs" / "README.md"
GUIDES = sorted((ROOT / "docs" / "guides").glob("*.md"))
CODE_PAGES = [page for page in PAGES if page.stem in ("architecture", "adding-a-model") or "internals" in page.parts]
"""Those that describe the source."""


class Block(NamedTuple):
    page: str
    """Its path from the root of the repository."""
    line: int
    language: str
    """Empty if it has none, or no fence."""
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"


def name_of(page):
    return page.relative_to(ROOT).as_posix()


@functools.cache
def _tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def _inline(page):
    return [child for token in _tokens(page) for child in token.children or ()]


def blocks(*languages):
    """All of them, if no language is given."""
    return [
        Block(name_of(page), token.map[0] + 1, token.info.strip(), token.content)
        for page in PAGES
        for token in _tokens(page)
        if token.type in ("fence", "code_block") and (not languages or token.info.strip() in languages)
    ]


def commands(block):
    """The words of each command in a shell's block, without comments."""
    lines = block.text.replace("\\\n", "").splitlines(keepends=True)
    if block.language == "console":
        lines = [line.removeprefix("$ ") for line in lines if line.startswith("$ ")]
    found, begun = [], ""
    for line in lines:
        try:
            found.append(shlex.split(begun + line, comments=True))
            begun = ""
        except ValueError:  # a quote goes on in the next line
            begun += line
    assert not begun, f"{block} leaves a quote open"
    return list(filter(None, found))


def code_spans(page):
    return [token.content for token in _inline(page) if token.type == "code_inline"]


def links(page):
    html = "".join(token.content for token in [*_tokens(page), *_inline(page)] if token.type.startswith("html"))
    targets = [token.attrs.get("href") or token.attrs.get("src") for token in _inline(page)]
    return [*filter(None, targets), *re.findall(r'(?:src|href)="(.*?)"', html)]


def local_links(page):
    """Each link into the repository, as its text, the path that it leads to, and its anchor."""
    for link in links(page):
        if not link.startswith(("https://", "http://127.0.0.1:8000/")):
            path, _, anchor = unquote(link).partition("#")
            yield link, (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    """As GitHub makes them of the headings."""
    tokens, counts = _tokens(page), Counter()
    for at, token in enumerate(tokens):
        if token.type == "heading_open":
            title = "".join(child.content for child in tokens[at + 1].children)
            counts[re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")] += 1
    return {f"{name}-{number}" if number else name for name, count in counts.items() for number in range(count)}
