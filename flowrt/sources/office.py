"""The text of PDF, Office and Parquet files, a page, paragraph or row at a time."""

import re
from collections.abc import Iterable, Iterator
from typing import IO, Any

from flowrt.errors import PermanentError
from flowrt.sources import opening
from flowrt.sources.opening import Alive

_DRAWING = "{http://schemas.openxmlformats.org/drawingml/2006/main}"


def pdf_text(file: IO[bytes], alive: Alive) -> Iterator[str]:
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


def docx_text(file: IO[bytes], alive: Alive) -> Iterator[str]:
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
    yield from _figure_texts(document.part)


def _figure_texts(part: Any) -> Iterator[str]:
    """SmartArt and the titles of charts, which lie in parts of their own."""
    from docx.oxml import parse_xml

    for link in part.rels.values():
        if not link.is_external and link.reltype.endswith(("/diagramData", "/chart")):
            for paragraph in parse_xml(link.target_part.blob).iter(f"{_DRAWING}p"):
                if text := "".join(each.text or "" for each in paragraph.iter(f"{_DRAWING}t")):
                    yield text


def pptx_text(file: IO[bytes], alive: Alive) -> Iterator[str]:
    import pptx

    opening.check_office_file(file)
    for slide in pptx.Presentation(file).slides:
        alive()
        yield from filter(None, _shape_texts(slide.shapes))
        yield from _figure_texts(slide.part)
        if slide.has_notes_slide and (notes := slide.notes_slide.notes_text_frame):
            yield notes.text
        yield ""


def _shape_texts(shapes: Iterable[Any]) -> Iterator[str]:
    from pptx.shapes.graphfrm import GraphicFrame
    from pptx.shapes.group import GroupShape

    for shape in shapes:
        if isinstance(shape, GroupShape):
            yield from _shape_texts(shape.shapes)
        elif shape.has_text_frame:
            yield shape.text_frame.text.replace("\v", "\n")
        elif isinstance(shape, GraphicFrame) and shape.has_table:
            yield from (_line(cell.text for cell in row.cells) for row in shape.table.rows)


def xlsx_text(file: IO[bytes], alive: Alive) -> Iterator[str]:
    from flowrt.sources.tables import sheets

    for name, rows in sheets(file, alive).items():
        yield name
        for _, cells in rows:
            if not isinstance(cells, list):
                raise PermanentError(f"sheet `{name}`: {cells}")
            yield _line(cells)
        yield ""


def parquet_text(file: IO[bytes], alive: Alive) -> Iterator[str]:
    from flowrt.sources.objects import parquet_objects

    for number, fields in parquet_objects(file, alive):
        if number == 1:
            yield _line(fields)
        yield _line(fields.values())


def _line(cells: Iterable[object]) -> str:
    return "\t".join("" if cell is None else str(cell) for cell in cells).strip()
