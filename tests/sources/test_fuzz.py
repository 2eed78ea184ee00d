"""Any input gives a result or a clear error."""

import contextlib
import gzip
import io
import zlib

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from flowrt import codec
from flowrt.errors import PermanentError, UsageError
from flowrt.sources import documents
from flowrt.sources.patterns import Glob, Patterns
from flowrt.sources.readers import explain
from flowrt.sources.records import Layout, read_records
from flowrt.spec.schema import InputSpec
from flowrt.spec.variables import Variables, retype

seeded = settings(max_examples=200, derandomize=True, deadline=None)


def spliced(*pieces):
    return st.lists(st.sampled_from(pieces), max_size=14).map("".join)


CELLS = spliced(
    *"019.,-+()$€−e/: T\"'\n\0²٣１", "2024-01-31", "31", "Jan", "n/a", "true", "9" * 19, "e+999"
)
TABLES = st.lists(st.lists(CELLS, max_size=4), max_size=4)
JSON = spliced(
    *'{}[],:"\\\n ', '"id":', '"text":', '{"text":"a","n":', "1}", "1e999", "NaN", "9" * 30,
    '"\\ud800"', '"é"', "null", "\ufeff",
)  # fmt: skip
TYPES = st.sampled_from([{}, *({"n": kind} for kind in ("number", "date", "boolean", "string"))])
MATTER = spliced(
    *"\n :-[]{},'\"#|?=.\t", "title: ", "a: ", "&x ", "*x", "<<: ", "!!int ", "é", "\0", "1.5",
    "9" * 5000, '"\\ud800"', '"\\U99999999"', "a = ", "2024-13-45", "07:32:00", "inf",
)  # fmt: skip


def check_records(content, type, types):
    layout = Layout(InputSpec(source="-", types=types), needs_text=False, keeps_columns=True)
    with contextlib.suppress(PermanentError, UsageError):
        lines = []
        for record in read_records(io.BytesIO(content), type, layout, lambda: None):
            assert bool(record.error) != bool(record.id)
            lines.append(record.line)
        assert lines == sorted(lines)


@seeded
@given(TABLES, st.sampled_from(",;\t"), TYPES)
def test_any_table(rows, delimiter, types):
    text = "\n".join(map(delimiter.join, [["text", "n", "m"], *rows]))
    check_records(text.encode(), "csv", types)


@seeded
@given(JSON, st.sampled_from(["json", "jsonl"]), TYPES)
def test_any_json(text, type, types):
    check_records(text.encode(), type, types)


@seeded
@given(st.binary(max_size=40), st.sampled_from([b"", b"\xff\xfe", b"\xef\xbb\xbf", b"text\n"]))
@example(b"\x1f\x8b", b"")
def test_any_bytes(content, start):
    if (start + content).startswith(b"\x1f\x8b"):
        with pytest.raises((EOFError, gzip.BadGzipFile, zlib.error)) as raised:
            check_records(content, "csv", {})
        reason, is_permanent = explain(raised.value, "csv", is_remote=False)
        assert reason.startswith("it is damaged") and is_permanent
        return
    for type in ("csv", "json", "jsonl"):
        # UTF-16 that is cut within a character is reported as a damaged file.
        with contextlib.suppress(UnicodeDecodeError):
            check_records(start + content, type, {})
    with contextlib.suppress(PermanentError):
        codec.dumps(documents.parse(io.BytesIO(start + content), "html", None, lambda: None))


@seeded
@given(MATTER, st.sampled_from([("---", "a: "), ("---", ""), ("+++", "a = ")]))
def test_any_front_matter_leaves_the_body(matter, form):
    file = io.BytesIO(f"{form[0]}\n{form[1]}{matter}\n{form[0]}\nThe body.".encode())
    with contextlib.suppress(PermanentError):
        text, _ = codec.loads(codec.dumps(documents.parse(file, "md", None, lambda: None)))
        assert text.endswith("The body.")


@seeded
@given(spliced(*"${}:- .\nAé1", "${A", "${UNSET:-", "${{ ENV.", "$A", "9" * 5000))
def test_any_text_with_variables(text):
    variables = Variables({"A": "$B"}, {})
    expanded, unset = variables.expand(text)
    assert set(unset) <= variables.used and "B" not in variables.used
    assert (value := retype(expanded)) is None or str(value) == expanded
    assert variables.expand(text.replace("$", "$$")) == (text, [])


@seeded
@given(spliced(*"*?[]!^-/\\.az", "**"))
def test_any_pattern(pattern):
    assert isinstance(Patterns([pattern]).match("a/z.a"), bool)
    if Glob(pattern).match("a/z.a") and "[" not in pattern:
        assert Glob(pattern).may_match_below("a")
