"""HTML as the text that a browser shows."""

import codecs
import re
from collections import Counter
from typing import Any

from flowrt.errors import PermanentError
from flowrt.sources import opening
from flowrt.sources.documents import Parsed, titled
from flowrt.sources.formats import MAX_HTML_NESTING

_UNSEEN = ["script", "style", "noscript", "template", "svg", "head"]
_PARAGRAPHS = (
    "p,div,h1,h2,h3,h4,h5,h6,pre,blockquote,table,ul,ol,dl,hr,section,article,header,footer,"
    "nav,aside,main,figure,figcaption,address,form,fieldset,details"
)
_CONTAINER = re.compile(
    r"<(/?)(div|section|article|aside|nav|main|header|footer|blockquote|center|ul|ol|dl|table|pre|"
    r"figure|details|fieldset)[\s>]",
    re.IGNORECASE,
)
_SAYS_XHTML = re.compile(r"<\?xml|w3\.org/1999/xhtml|//DTD XHTML")
# An HTML parser takes `<script/>` for an opening tag, and all that follows for its content.
_SELF_CLOSED = re.compile(
    r"""<(?!br\b)([a-z][\w:-]*+)((?:[^<>"'/]++|/(?!>)|"[^"<]*+"|'[^'<]*+')*+)/>""", re.IGNORECASE
)
_LINES = "br,li,tr,dt,dd,option,summary,caption"
# Private stand-ins for the breaks that must outlast the collapse of white space.
_PARAGRAPH, _LINE = "\ufdd0", "\ufdd1"


def html(data: bytes, encoding: str | None) -> Parsed:
    markup = opening.decode(data, _declared_charset(data) or encoding)
    return _page(_closed(markup) if _SAYS_XHTML.search(markup, 0, 4096) else markup)


def xhtml(data: bytes, encoding: str | None) -> Parsed:
    return _page(_closed(opening.decode(data, _declared_charset(data) or encoding)))


def _closed(markup: str) -> str:
    return _SELF_CLOSED.sub(r"<\1\2></\1>", markup)


def _declared_charset(page: bytes) -> str | None:
    found = re.search(rb"<meta[^>]+charset\s*=\s*[\"']?([\w-]+)", page[:4096], re.IGNORECASE)
    try:
        name = codecs.lookup(found[1].decode()).name if found else "ascii"
    except LookupError:
        return None
    # Browsers read the first two as Windows-1252, and a page may claim Unicode wrongly.
    return None if name.startswith(("ascii", "utf")) or name == "iso8859-1" else name


def _check_depth(markup: str) -> None:
    """The time that a parser takes grows with the square of the depth."""
    depths: Counter[str] = Counter()
    depth = 0
    for tag in _CONTAINER.finditer(markup):
        name = tag[2].lower()
        step = -bool(depths[name]) if tag[1] else 1
        depths[name] += step
        if (depth := depth + step) > MAX_HTML_NESTING:
            raise PermanentError(f"its elements nest over {MAX_HTML_NESTING:,} deep")


def _page(markup: str) -> Parsed:
    from selectolax.lexbor import LexborHTMLParser

    _check_depth(markup)
    page = LexborHTMLParser(markup, scripting=True)
    tags: dict[str, Any] = {}
    for meta in page.css("meta[content]"):
        name = (meta.attributes.get("name") or meta.attributes.get("property") or "").lower()
        if name and name != "viewport" and (content := meta.attributes["content"]):
            tags[name] = re.split(r"\s*,\s*", content.strip()) if name == "keywords" else content
    if title := page.css_first("title:not(svg title)"):
        tags["title"] = " ".join(title.text().split())
    if page.root and (language := page.root.attributes.get("lang")):
        tags["lang"] = language
    page.strip_tags([*_UNSEEN, "title"], recursive=True)
    for node in page.css("pre"):
        node.insert_before(_PARAGRAPH + node.text().replace("\n", _LINE) + _PARAGRAPH)
    page.strip_tags(["pre"], recursive=True)
    for selector, mark in ((_PARAGRAPHS, _PARAGRAPH), (_LINES, _LINE), ("td,th,button", " ")):
        for node in page.css(selector):
            node.insert_before(mark)
            node.insert_after(mark)
    words = " ".join((page.body.text() if page.body else "").split())
    text = re.sub(
        f" ?[{_PARAGRAPH}{_LINE}][ {_PARAGRAPH}{_LINE}]*",
        lambda found: "\n\n" if _PARAGRAPH in found[0] else "\n",
        words,
    )
    return titled(tags.get("title", ""), text.strip()), tags
