"""CSV and XLSX as rows of cells, and where a table's header is."""

import csv
import datetime
import itertools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cache, lru_cache
from typing import IO, Any

from flowrt.errors import PermanentError
from flowrt.sources import opening
from flowrt.sources.formats import MAX_RECORD_CHARACTERS
from flowrt.sources.objects import TOO_LONG, BadRecord

# A line number, and the row's cells. Rows with nothing in them are left out.
Row = tuple[int, list[Any] | BadRecord]

_SAMPLE_LINES, _SAMPLE_CHARACTERS = 2000, 1 << 20
_MAX_TITLE_ROWS = 20
_NOT_CALCULATED = "has no value. Open the file in a spreadsheet program, recalculate and save."
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*')


class Unended(list[Any]):
    """The cells of a last row that has no line end, as in a file that was cut off."""


@lru_cache(1024, typed=True)
def fold(name: object) -> str:
    """Names match whatever their case or padding."""
    return " ".join(str(name).replace("\ufeff", "").split()).casefold()


def csv_rows(
    lines: Iterable[str | None], delimiter: str | None, usual: str, width: int = 0
) -> tuple[str, Iterator[Row]]:
    """The delimiter, which is `usual` unless another fits better, and the rows.

    `width` is the number of columns, if the user has named them.
    """
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    sample: list[str] = []
    rest, size = _whole(lines), 0
    for line in rest:
        sample.append(line if sample else line.removeprefix("\ufeff"))
        if (size := size + len(line)) > _SAMPLE_CHARACTERS or len(sample) >= _SAMPLE_LINES:
            break
    if sample and (hint := _EXCEL_HINT.fullmatch(sample[0])):
        delimiter, sample[0] = delimiter or hint[1], "\n"
    if sample and sample[0].startswith("```"):
        # A table that was pasted from a chat or a Markdown page.
        sample = ["\n" if line.startswith("```") else line for line in sample]
    choices = delimiter or dict.fromkeys(usual + ",;\t|")
    dialects = [(each, csv.QUOTE_MINIMAL) for each in choices]
    if "\t" in choices:
        # Most programs that write tabs take a quotation mark for a plain character.
        dialects.append(("\t", csv.QUOTE_NONE))
    best = max(dialects, key=lambda dialect: _fit(sample, width, *dialect))
    return best[0], _parsed(itertools.chain(sample, rest), *best)


def _whole(lines: Iterable[str | None]) -> Iterator[str]:
    for number, line in enumerate(lines, 1):
        if line is None:
            # It may hold an open quote, so where the next row starts is unknown.
            raise PermanentError(f"line {number} is too long: {TOO_LONG}")
        yield line


def _fit(sample: list[str], width: int, delimiter: str, quoting: int) -> tuple[bool, float]:
    """Whether the commonest width of a row is `width`, and the share of lines in such rows."""
    rows = list(_parsed(sample, delimiter, quoting))
    ends = [line for line, _ in rows[1:]] + [len(sample) + 1]
    widths: Counter[int] = Counter()
    for (line, cells), end in zip(rows, ends):
        if isinstance(cells, list) and len(cells) > 1:
            widths[len(cells)] += end - line
    commonest, lines = (widths.most_common(1) or [(0, 0)])[0]
    share = lines / max(1, len(sample))
    # A one-column table may have a semicolon or a tab here and there.
    return (commonest == width, share) if share > 0.3 else (False, 0.0)


def _parsed(lines: Iterable[str], delimiter: str, quoting: Any) -> Iterator[Row]:
    held, line = 0, ""

    def metered() -> Iterator[str]:
        nonlocal held, line
        for line in lines:
            if (held := held + len(line)) > 2 * MAX_RECORD_CHARACTERS:
                raise PermanentError(f"the row on line {start} is too long: {TOO_LONG}")
            yield line

    reader = csv.reader(
        metered(), delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=True
    )
    while True:
        start, held = reader.line_num + 1, 0
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            yield (
                start,
                BadRecord(
                    f"a quotation mark is stray or never closed, up to line {reader.line_num} "
                    f'({error}). Inside a quoted cell, write it as "".'
                ),
            )
        else:
            if any(map(str.strip, cells)):
                yield start, cells if line[-1] in "\r\n" else Unended(cells)


def sheets(file: IO[bytes], alive: opening.Alive) -> dict[str, Iterator[Row]]:
    """The visible sheets of a workbook, each read only when it is asked for."""
    import warnings

    import openpyxl

    # They are about styles and extensions, which play no part here.
    warnings.filterwarnings("ignore", module="openpyxl")
    opening.check_office_file(file)
    book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
    visible = (sheet for sheet in book.worksheets if sheet.sheet_state == "visible")
    # openpyxl gives either values or formulas. The second reading starts only at a blank cell.
    formulas = cache(lambda: openpyxl.load_workbook(file, read_only=True, keep_links=False))
    return {sheet.title: _sheet_rows(sheet, formulas, alive) for sheet in visible}


def _numbered_rows(sheet: Any, alive: opening.Alive) -> Iterator[tuple[int, Any]]:
    # Some programs declare a smaller range than they fill.
    sheet.reset_dimensions()
    for numbered in enumerate(sheet.iter_rows(), 1):
        alive()
        yield numbered


def _sheet_rows(sheet: Any, formulas: Callable[[], Any], alive: opening.Alive) -> Iterator[Row]:
    from openpyxl.cell.read_only import EMPTY_CELL

    written = None
    for number, row in _numbered_rows(sheet, alive):
        # A formula whose result is an empty text has the type `str`.
        blank = [c for c in row if c.value is None and c is not EMPTY_CELL and c.data_type == "n"]
        if blank:
            written = written or _numbered_rows(formulas()[sheet.title], alive)
            twin = next(cells for each, cells in written if each == number)
            if cell := next((c for c in blank if twin[c.column - 1].data_type == "f"), None):
                yield number, BadRecord(f"the formula in {cell.coordinate} {_NOT_CALCULATED}")
                continue
        if filled(cells := [_shown(cell) for cell in row]):
            yield number, cells


def _shown(cell: Any) -> Any:
    value = cell.value
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date()
    if isinstance(value, datetime.timedelta):
        return str(value)
    if type(value) is int and re.fullmatch("00+", cell.number_format or ""):
        return str(value).zfill(len(cell.number_format))
    return "" if value is None else value


def filled(cells: Sequence[Any]) -> int:
    return sum(1 for cell in cells if not isinstance(cell, str) or cell.strip())


def header_index(rows: Sequence[list[Any]], wanted: Collection[str]) -> int:
    """The row with the most wanted names, and then the most words. A title is no wider."""
    counts = [filled(cells) for cells in rows[: 5 * _MAX_TITLE_ROWS]]
    scores = {}
    for index, cells in enumerate(rows[:_MAX_TITLE_ROWS]):
        names = len({fold(cell) for cell in cells}.intersection(wanted))
        below_titles = max(counts[:index], default=0) < max(2, counts[index] + (names > 1))
        # A title may be one of the wanted words itself.
        may_be_title = counts[index] == 1 and counts.count(1) * 2 < len(counts)
        if names and below_titles and not may_be_title:
            scores[index] = names, sum(str(cell).lstrip()[:1].isalpha() for cell in cells)
    if scores:
        return max(scores, key=scores.__getitem__)
    widest = max(counts, default=0)
    if rows and len(rows[0]) == widest == 2 and counts[0] == 1 and not filled(rows[0][:1]):
        # pandas leaves the column of its index unnamed.
        return 0
    wide = (index for index, count in enumerate(counts[:_MAX_TITLE_ROWS]) if count * 2 > widest)
    return next(wide, 0)


def column_names(header: Sequence[Any]) -> list[str]:
    """A column with no name goes by its number, and a repeated name gets that number too."""
    names: dict[str, str] = {}
    for number, cell in enumerate(header, 1):
        name = " ".join(str(cell).split()) or str(number)
        while fold(name) in names:
            name = f"{name}_{number}"
        names[fold(name)] = name
    return list(names.values())
