"""A whole file as one document: its text, and the tags that it gives itself."""

import codecs
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import IO, Any

import orjson

from flowrt.errors import PermanentError
from flowrt.sources import opening
from flowrt.sources.formats import DOCUMENT_TYPES, MAX_HTML_NESTING, MAX_TEXT_BYTES
from flowrt.sources.opening import Alive

Parsed = tuple[str, dict[str, Any]]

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


def parse(file: IO[bytes], type: str, encoding: str | None, alive: Alive) -> Parsed:
    if read := _BINARY.get(type):
        return _joined(read(file, alive), "\f" if type == "pdf" else "\n"), {}
    data = opening.read_whole(opening.decompressed(file))
    mime_type = DOCUMENT_TYPES.get(type)
    if mime_type == "text/html":
        markup = opening.decode(data, _declared_charset(data) or encoding)
        if type == "xhtml" or _SAYS_XHTML.search(markup, 0, 4096):
            markup = _SELF_CLOSED.sub(r"<\1\2></\1>", markup)
        return _html(markup)
    text = opening.decode(data, encoding)
    if mime_type == "text/markdown":
        return _markdown(text)
    return (_readable_json(text) if type in ("json", "jsonl", "ndjson") else text), {}


def _joined(parts: Iterable[str], separator: str) -> str:
    kept, size = [], 0
    for part in parts:
        if (size := size + len(part) + 1) > MAX_TEXT_BYTES:
            raise opening.too_large(MAX_TEXT_BYTES)
        kept.append(part)
    return separator.join(kept)


def _readable_json(text: str) -> str:
    """Spell out escapes such as `\\u00e9`, which no query would match."""

    def respell(found: re.Match[str]) -> str:
        try:
            return f'"{orjson.loads(found[0])}"' if "\\" in found[0] else found[0]
        except orjson.JSONDecodeError:
            return found[0]

    return re.sub(r'"(?:[^"\\\n]++|\\.)*+"?', respell, text) if "\\" in text else text


def _markdown(text: str) -> Parsed:
    if not text.lstrip().startswith(("---", "+++")):
        return text, {}
    from flowrt.sources.front_matter import split

    body, tags = split(text)
    title = tags.get("title")
    return _titled(title if isinstance(title, str) else "", body), tags


def _titled(title: str, body: str) -> str:
    return body if title in body[: len(title) + 200] else f"{title}\n\n{body}".rstrip()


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


def _html(markup: str) -> Parsed:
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
    return _titled(tags.get("title", ""), text.strip()), tags


def _pdf(file: IO[bytes], alive: Alive) -> Iterator[str]:
    import pypdfium2 as pdfium

    try:
        pdf = pdfium.PdfDocument(file)
    except pdfium.PdfiumError as error:
        if error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY):
            raise PermanentError("it is an encrypted PDF. Save a copy with no password.") from None
        raise
    has_text = False
    try:
        for page in pdf:
            # PDFium marks a hyphen that only breaks a word at the end of a line.
            text = re.sub("[\x02\ufffe]", "", page.get_textpage().get_text_range())
            page.close()
            alive()
            has_text = has_text or bool(text.strip())
            yield opening.unix_lines(text).replace("\f", "\n")
    finally:
        pdf.close()
    if not has_text:
        raise PermanentError(
            "it is a PDF with no text, probably scanned. Name an OCR reader under `readers`."
        )


def _docx(file: IO[bytes], alive: Alive) -> Iterator[str]:
    import docx
    from docx.oxml import parse_xml
    from docx.oxml.ns import qn

    opening.check_office_file(file)
    document = docx.Document(file)
    parts = [each.target_part for each in document.part.rels.values() if not each.is_external]
    margins = re.compile(r"/(footnotes|endnotes|header\d*|footer\d*)\.xml$")
    extras = sorted((p for p in parts if margins.search(p.partname)), key=lambda p: p.partname)
    # python-docx's own `paragraphs` leaves out text boxes, content controls and tracked insertions.
    for root in (document.element.body, *(parse_xml(part.blob) for part in extras)):
        for copy in list(root.iter("{*}Fallback", qn("w:moveFrom"))):
            copy.getparent().remove(copy)
        for paragraph in root.iter(qn("w:p")):
            alive()
            runs = paragraph.iter(qn("w:r"))
            own = (run for run in runs if next(run.iterancestors(qn("w:p"))) is paragraph)
            if text := "".join(run.text for run in own).strip():
                yield text if paragraph.getparent().tag == qn("w:tc") else text + "\n"


def _pptx(file: IO[bytes], alive: Alive) -> Iterator[str]:
    import pptx

    opening.check_office_file(file)
    for slide in pptx.Presentation(file).slides:
        alive()
        yield from filter(None, _shape_texts(slide.shapes))
        if slide.has_notes_slide and (notes := slide.notes_slide.notes_text_frame):
            yield notes.text
        yield ""


def _shape_texts(shapes: Iterable[Any]) -> Iterator[str]:
    for shape in shapes:
        if hasattr(shape, "shapes"):
            yield from _shape_texts(shape.shapes)
        elif shape.has_text_frame:
            yield shape.text_frame.text.replace("\v", "\n")
        elif getattr(shape, "has_table", False):
            yield from (_line(cell.text for cell in row.cells) for row in shape.table.rows)


def _xlsx(file: IO[bytes], alive: Alive) -> Iterator[str]:
    from flowrt.sources.tables import sheets

    for name, rows in sheets(file, alive).items():
        yield name
        for _, cells in rows:
            if not isinstance(cells, list):
                raise PermanentError(f"sheet `{name}`: {cells}")
            yield _line(cells)
        yield ""


def _parquet(file: IO[bytes], alive: Alive) -> Iterator[str]:
    from flowrt.sources.objects import parquet_objects

    for number, fields in parquet_objects(file, alive):
        if number == 1:
            yield _line(fields)
        yield _line(fields.values())


def _line(cells: Iterable[object]) -> str:
    return "\t".join("" if cell is None else str(cell) for cell in cells).strip()


_BINARY = {"pdf": _pdf, "docx": _docx, "pptx": _pptx, "xlsx": _xlsx, "parquet": _parquet}
