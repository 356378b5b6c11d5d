"""From a model's answer to Markdown, HTML and JSON. Markdown is judged by what a CommonMark renderer makes of it."""

import itertools
import json
import random
import re
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt

from mirada.tasks.documents.doctags import read_doctags
from mirada.tasks.documents.formats import WRITERS
from mirada.tasks.documents.records import ConvertedPage, PageBlock
from mirada.tasks.documents.written_markdown import read_markdown

AT = "<loc_50><loc_100><loc_250><loc_125>"
PAGE = (
    f"<doctag><title>{AT}Report</title>\n<section_header_level_1>{AT}Costs</section_header_level_1>\n"
    f"<text>{AT}Of H$_{{2}}$O, see [1] and snake_case.</text>\n"
    f"<ordered_list><list_item>{AT}3. Third</list_item><unordered_list><list_item>{AT}\u00b7 Inner</list_item>"
    f"</unordered_list><list_item>{AT}4. Fourth</list_item></ordered_list>\n"
    f"<otsl>{AT}<ched>Part<ched>Price<lcel><nl><fcel>Bolt<fcel>1.50<ecel><nl><ucel><fcel>007<fcel>x<nl>"
    f"<caption>{AT}Table 1</caption></otsl>\n<formula>{AT}a^2 < b</formula>\n"
    f"<code>{AT}<_Python_>if a <b:\n    print(1)</code>\n<picture>{AT}<logo></picture></doctag>"
)
MARKDOWN = """# Report

## Costs

Of H<sub>2</sub>O, see [1] and snake_case.

3. Third
   - Inner
4. Fourth

| Part | Price |  |
| --- | --- | --- |
| Bolt | 1.50 |  |
|  | 007 | x |

Table 1

$$a^2 < b$$

```python
if a <b:
    print(1)
```

<!-- image -->
"""
AWKWARD = [
    "<script>alert(1)</script>",
    "<img src=x onerror=alert(1)> and <b",
    "![a](https://example.com/a.png) [b](javascript:alert(1)) <https://example.com>",
    "[ref]: https://example.com",
    "*stars* __under__ `ticks` ~~gone~~ a|b back\\slash \\[x\\](y)",
    "&lt; &amp; &#60; AT&T",
    "p < 0.05 and q > 3, <5 or >7",
    "# 1 in sales #",
    "> 5",
    "---",
    "+ 5",
    "1999. A year",
    "<!-- hidden -->",
]


class Shown(HTMLParser):
    """What a browser would show of a body."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(html.split("<body>")[-1])

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def written(blocks, format):
    return "".join(WRITERS[format].pieces([ConvertedPage(1, blocks)], "a<b>.pdf"))


def shown(blocks, format):
    text = written(blocks, format)
    return Shown(MarkdownIt().enable(["table", "strikethrough"]).render(text) if format == "markdown" else text)


def test_a_page_in_each_format():
    blocks, warnings = read_doctags(PAGE)
    assert not warnings
    assert written(blocks, "markdown") == MARKDOWN
    html = written(blocks, "html").replace("\n", "")
    assert "<title>a&lt;b&gt;.pdf</title>" in html
    assert '<ol><li value="3">Third<ul><li>Inner</li></ul></li><li value="4">Fourth</li></ol>' in html
    assert '<tr><th>Part</th><th colspan="2">Price</th></tr><tr><td rowspan="2">Bolt</td>' in html
    assert "<msup><mi>a</mi><mn>2</mn></msup><mo>&lt;</mo>" in html
    [page] = json.loads(written(blocks, "json"))["pages"]
    assert page["blocks"][0] == {"type": "heading", "text": "Report", "level": 1, "box": [0.1, 0.2, 0.5, 0.25]}
    assert list(map(PageBlock.from_json, page["blocks"])) == blocks


@pytest.mark.parametrize("format", ["markdown", "html"])
@pytest.mark.parametrize(
    ("template", "tags"),
    [
        ("<text>{}</text>", {"p"}),
        ("<title>{}</title>", {"h1"}),
        ("<unordered_list><list_item>{}</list_item></unordered_list>", {"ul", "ol", "li"}),
        ("<otsl><fcel>{}<nl></otsl>", {"table", "thead", "tr", "th", "td"}),
        ("<code>```\n{}</code>", {"pre", "code"}),
    ],
)
def test_a_pages_text_stays_text(format, template, tags):
    for text in AWKWARD:
        blocks, warnings = read_doctags(template.format(text))
        result = shown(blocks, format)
        assert not warnings
        assert set(result.tags) - {"section"} <= tags, text
        assert result.text.strip().removeprefix("```\n") == (text.removeprefix("1999. ") if "li" in tags else text)


@pytest.mark.parametrize("format", ["markdown", "html"])
def test_a_formula_brings_no_markup(format):
    for latex in [r"\text{<script>alert(1)</script>}", r"\href{javascript:alert(1)}{x}", r"![a](b) \frac{", "x^"]:
        result = shown(read_doctags(f"<formula>{latex}</formula>")[0], format)
        assert not {"script", "a", "img"} & set(result.tags)
        assert "href" not in result.attributes
        assert result.text.strip()


def test_no_word_is_lost_whatever_the_tags():
    names = "text title otsl picture chart list_item ordered_list code formula paragraph key_value_region caption form"
    tags = [f"<{slash}{name}>" for name in names.split() for slash in ("", "/")]
    tags += [AT, "<loc_3>", "<key_0>", "</key_0>", "<value_1>", "</value_1>", "<_C_>", "<unheard_of>"]
    tags += 2 * ["<fcel>", "<ecel>", "<lcel>", "<ucel>", "<xcel>", "<ched>", "<nl>"]
    chance = random.Random(0)
    for _ in range(300):
        answer = "".join(chance.choice(tags) if chance.random() < 0.7 else f" w{at}x " for at in range(30))
        blocks, _ = read_doctags(answer)
        for format in WRITERS:
            found = set(re.findall(r"w\d+x", written(blocks, format)))
            assert found == set(re.findall(r"w\d+x", answer)), answer


def test_malformed_tags_keep_their_order_and_a_misplaced_cell_is_named():
    blocks, warnings = read_doctags(f"<text>{AT}One<paragraph>Two</text>Three<text>{AT}Four<loc_")
    assert [block.text for block in blocks] == ["One", "Two", "Three", "Four"]
    assert not warnings
    [table, stray], [warning] = read_doctags("<otsl><fcel><fcel>a<ecel>b<nl>")
    assert [cell.text for cell in table.cells] == ["", "a", ""]
    assert stray.text == "b"
    assert "malformed" in warning


@pytest.mark.parametrize("format", ["markdown", "html"])
@pytest.mark.parametrize("template", ["<text>{}{}</text>", "<code>{}<_HTML_>{}</code>", "<otsl>{}<fcel>{}<nl></otsl>"])
def test_a_page_may_show_the_names_of_doctags(format, template):
    text = "Use <title>, <form> and <text>a</text> or <code>b</code> in <caption>."
    blocks, warnings = read_doctags(f"<doctag>{template.format(AT, text)}\n<text>{AT}End</text></doctag>")
    assert (len(blocks), warnings) == (2, [])
    assert shown(blocks, format).text.split() == [*text.split(), "End"]


def test_a_renderer_shows_the_numbers_that_the_pages_have():
    def item(number, level=1):
        return PageBlock("list_item", f"n{number}", level, number)

    pages = [[item(1), item(2), item(5), item(3, 2), item(4, 2), item(9, 2), item(6)], [item(7)], [], [item(1)]]
    text = "".join(WRITERS["markdown"].pieces([ConvertedPage(1, blocks) for blocks in pages], ""))
    counters = []
    numbered = []
    for token in MarkdownIt().parse(text):
        if token.type == "ordered_list_open":
            counters.append(itertools.count(token.attrs.get("start", 1)))
        elif token.type == "ordered_list_close":
            counters.pop()
        elif token.type == "inline":
            numbered.append(PageBlock("list_item", token.content, len(counters), next(counters[-1])))
    assert numbered == [block for blocks in pages for block in blocks]


def test_items_keep_their_own_labels_and_stay_siblings():
    items = "".join(f"<list_item>{AT}{text}</list_item>" for text in ("2.1 Scope", "2.2. Terms"))
    blocks, _ = read_doctags(f"<ordered_list><ordered_list>{items}</ordered_list></ordered_list>")
    assert written(blocks, "markdown") == "- 2.1 Scope\n- 2.2. Terms\n"


@pytest.mark.parametrize("format", ["markdown", "html"])
def test_a_written_table_loses_no_text(format):
    cells = ["List<String>", "a<b and c>d", "<script>", "<!-- e -->", "f"]
    html = "<table><tr>" + "".join(f"<td>{cell}</td>" for cell in cells) + "<td>10<sup>2</sup></td></tr></table>"
    result = shown(read_markdown(html), format)
    assert "".join(result.text.split()) == "".join(cells).replace(" ", "") + "102"
    assert "sup" in result.tags
    for pipes in ("| a | b |\n|---|---|\n| c | d | e |", "a | b\n---|---\nc | d | e"):
        assert shown(read_markdown(pipes), format).text.split() == list("abcde")


def test_prose_between_two_formulas_is_no_formula():
    assert [block.type for block in read_markdown("$$a$$ (1)\n\nProse\n\n$$b$$")] == ["markdown", "formula"]


def test_a_model_that_writes_markdown_gives_its_text():
    text = "# Title\n\nSome *stress*, $a<b$, x<sup>2</sup> and `<div>`.\n\n$$x^2$$\n\n```html\n<b>[a](b)</b>\n```\n"
    assert written(read_markdown(text), "markdown") == text
    assert written(read_markdown("```markdown\n# Title\n```"), "markdown") == "# Title\n"
    assert {"h1", "em", "sup", "math", "pre"} <= set(shown(read_markdown(text), "html").tags)


@pytest.mark.parametrize(
    "table",
    [
        '<table border=1><tr><td rowspan="2">a<td onclick=x>b &amp; <i>c</i></tr><tr><td>d</td></tr></table>',
        "<fcel>a<fcel>b & c<nl><ucel><fcel>d<nl>",
    ],
)
def test_its_tables_are_read_in_html_and_otsl(table):
    before, block, after = read_markdown(f"Before\n\n{table}\nAfter")
    assert (before.text, after.text) == ("Before", "After")
    cells = [(" ".join(cell.text.split()), cell.row, cell.column, cell.row_span) for cell in block.cells]
    assert cells == [("a", 0, 0, 2), ("b & c", 0, 1, 1), ("d", 1, 1, 1)]


@pytest.mark.parametrize("format", ["markdown", "html"])
def test_what_it_copies_from_a_page_is_no_tag_or_link(format):
    for text in [*AWKWARD, "<div>\n```\n</div>\n\n<script>1</script>", "| a |\n|---|\n| <img src=x> |", "```\n<b>"]:
        blocks = read_markdown(text) + read_markdown("```\n<script>1</script>\n```")
        assert not {"script", "img", "a", "div", "b"} & set(shown(blocks, format).tags), text
