import csv
import datetime
import gzip
import io
import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flowrt import UsageError
from flowrt.analytics.csv_table import csv_table
from flowrt.sources.formats import MAX_RECORD_CHARACTERS
from flowrt.sources.records import Layout, read_records
from flowrt.spec.schema import InputSpec

CLEAN = 'id,text,price,code,sold\nr1,"Café, hot\nor cold",1.5,007,2024-01-31\nr2,Tea,20,120,\n'
EXPECTED = [
    ("r1", "Café, hot\nor cold", {"price": 1.5, "code": "007", "sold": "2024-01-31"}),
    ("r2", "Tea", {"price": 20, "code": "120"}),
]
SEMICOLONS = 'id;text;price;code;sold\nr1;"Café, hot\nor cold";1,5;007;31.01.2024\nr2;Tea;20;120;\n'
OBJECTS = [{"id": id, "text": text, **tags} for id, text, tags in EXPECTED]
LINES = "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in OBJECTS)


def plain(docs):
    return [doc if isinstance(doc, str) else (doc.id, doc.text, doc.tags) for doc in docs]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.csv", CLEAN),
        ("bom.csv", "\ufeff" + CLEAN),
        ("wide.csv", CLEAN.encode("utf-16")),
        ("windows.csv", CLEAN.replace("\n", "\r\n").encode("cp1252")),
        ("mac.csv", CLEAN.replace("\n", "\r")),
        ("semicolons.csv", SEMICOLONS),
        ("hint.csv", "sep=;\n" + SEMICOLONS),
        ("tabs.tsv", SEMICOLONS.replace(";", "\t")),
        ("title.csv", "Menu, spring\nText\n\n" + CLEAN),
        ("padded-title.csv", "Menu,,,,\n,,,,\n" + CLEAN + ",,,,\n\n"),
        ("padded.csv", CLEAN.replace("id,text,price", " ID , Text ,price ")),
        ("joined.csv", CLEAN.replace("r2", "id,text,price,code,sold\nr2")),
        ("american.CSV", CLEAN.replace("2024-01-31", "1/31/2024")),
        ("packed.csv.gz", gzip.compress(CLEAN.encode())),
        ("bom.jsonl", "\ufeff" + LINES.replace("\n", "\r\n\r\n")),
        ("wide.jsonl", LINES.encode("utf-16")),
        ("windows.ndjson", LINES.encode("cp1252")),
        ("list.json", "\ufeff" + json.dumps(OBJECTS, indent=2)),
        ("lines.json", LINES),
        ("list.jsonl", json.dumps(OBJECTS, indent=1)),
        ("pasted.csv", f"```csv\n{CLEAN}```\n"),
        ("amounts.csv", CLEAN.replace("1.5", "$1.50").replace(",20,", ",２０,")),
        ("wrapped.json", json.dumps({"count": 2, "items": OBJECTS})),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_each_way_of_saving_gives_the_clean_result(read, name, content):
    assert plain(read(name, content)) == EXPECTED


@pytest.mark.parametrize("count", [2, 1500])
def test_units_and_totals_are_no_records(read, count):
    rows = "r1,Ash,1.5,2\n" * count
    clean = plain(read("a.csv", f"id,text,price,area\n{rows}"))
    totals = f'Total,,"{1.5 * count:,}",{2 * count}\n'
    assert plain(read("a.csv", f"id,text,price,area\n,,$,m2\n{rows}{totals}")) == clean


@pytest.mark.parametrize(
    "rows",
    [
        "Shell,1,\nBP,2,\nTotal,4,\n",
        "Shell,1,\nBP,2,\nTotal,3,France\n",
        "Shell,1,\nBP,2,\nTotal,3,\nEni,4,\n",
        "Shell,1,\n" * 1500 + "Total,7,\n",
        "Shell,n/a,\nBP,2,\nEni,3,\n",
        "abc,,\n12,2,\n13,3,\n",
    ],
    ids=lambda rows: rows[-24:],
)
def test_a_row_that_only_looks_like_units_or_totals_is_kept(read, rows):
    assert len(read("a.csv", f"text,rank,land\n{rows}")) == rows.count("\n")


def test_an_sql_table_leaves_out_its_totals(tmp_path):
    (tmp_path / "a.csv").write_text("tree,height\nAsh,1.5\nElm,2\nTotal,3.5\n")
    table = csv_table([str(tmp_path / "a.csv")], "csv", lambda: None)
    assert table.to_pydict() == {"tree": ["Ash", "Elm"], "height": [1.5, 2]}


def test_a_first_row_of_missing_values_is_no_row_of_units(tmp_path):
    (tmp_path / "a.csv").write_text("growth,change\nNA,NA\n1.5,2\n2,3\n")
    table = csv_table([str(tmp_path / "a.csv")], "csv", lambda: None)
    assert table.to_pydict() == {"growth": [None, 1.5, 2], "change": [None, 2, 3]}


def test_xlsx_with_a_title_and_a_sheet_of_notes(read, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes", "about this"])
    sheet = book.create_sheet("Menu")
    for row in (["Menu"], [], ["ID", "Text", "price", "code", "sold"]):
        sheet.append(row)
    sheet.append(["r1", "Café, hot\nor cold", 1.5, 7, datetime.datetime(2024, 1, 31)])
    sheet.append(["r2", "Tea", 20, "120"])
    sheet["D4"].number_format = "000"
    book.save(tmp_path / "a.xlsx")
    assert plain(read("a.xlsx")) == EXPECTED
    book.copy_worksheet(sheet)
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(UsageError, match="--sheet"):
        read("a.xlsx")
    assert plain(read("a.xlsx", sheet="menu")) == EXPECTED


def test_parquet_keeps_its_types(read, tmp_path):
    at = pa.array([1_700_000_000_000_000_001], pa.timestamp("ns"))
    table = pa.table({"id": [7], "text": ["ash"], "at": at, "list": [[1, 2]], "x": [float("nan")]})
    pq.write_table(table, tmp_path / "a.parquet")
    tags = {"at": "2023-11-14T22:13:20", "list": [1, 2], "x": None}
    assert plain(read("a.parquet")) == [("7", "ash", tags)]


def test_a_missing_column_lists_those_that_there_are(synced):
    synced.project.write("a.csv", "sku,name\n1,ash\n")
    for options in ([], ["--text-field", "nmae"], ["--text-field", "name", "--id-field", "x"]):
        done = synced.project.run("index", "index.yml", "a.csv", *options, status=2)
        assert "`sku`, `name`" in done.stderr
    assert not synced.documents()


def test_a_table_with_no_header_loses_no_row(read):
    named = read("a.csv", "3,Ash,Tall\n4,Elm,Wide\n", columns=["class", "title", "text"])
    numbered = read("a.csv", text_fields=["2", "3"])
    assert (
        [doc.text for doc in named] == [doc.text for doc in numbered] == ["Ash\nTall", "Elm\nWide"]
    )
    assert named[0].tags == {"class": 3, "title": "Ash"}


def test_rows_with_no_id_get_stable_and_distinct_ones(read):
    before = [doc.id for doc in read("a.csv", "text,n\nash,1\nelm,2\nash,1\n")]
    after = [doc.id for doc in read("a.csv", "n,text\n0,oak\n1,ash\n2,elm\n1,ash\n")]
    assert len(set(before)) == 3 and after[1:] == before


def test_a_template_and_declared_types(read):
    docs = read(
        "a.csv",
        "sku,Full name,zip,n,sold\n1,Ash,10001,007,01/02/2024\n2,Elm,10002,many,\n",
        id_field="SKU",
        template="{full name} ({zip})",
        types={"zip": "string", "n": "number", "sold": "%d/%m/%Y"},
    )
    tags = {"Full name": "Ash", "zip": "10001", "n": 7, "sold": "2024-02-01"}
    assert plain(docs) == [
        ("1", "Ash (10001)", tags),
        "a.csv:3: `n` is 'many', which is not a number",
    ]


def test_what_is_ambiguous_is_not_guessed(read):
    with pytest.raises(UsageError, match="--type 'sold=%d/%m/%Y'"):
        read("a.csv", "text,sold\nash,01/02/2024\n")
    assert "--decimal" in read("a.csv", "text;n\nash;1.234\n")[0]
    assert read("a.csv", decimal=",")[0].tags == {"n": 1234}
    assert read("a.csv", "text;n;m\nash;1.234;2,5\n")[0].tags == {"n": 1234, "m": 2.5}


@pytest.mark.parametrize(
    "cell", ["+4930123456", "12E3", "1.2.3", "123456789012345678901", "nan", "1_000", "0x1f", "١٢"]
)
def test_codes_stay_as_typed(read, cell):
    assert read("a.csv", f"text,code\nash,{cell}\n")[0].tags == {"code": cell}


def test_amounts_are_numbers_unless_currencies_mix(read):
    docs = read("a.csv", 'text,a,b\nx,"($1,200.50)",$5\ny,3-,€5\nz,n/a,5\n')
    assert [(d.tags["a"], d.tags["b"]) for d in docs] == [(-1200.5, "$5"), (-3, "€5"), (None, 5)]


def test_a_bomb_of_empty_lines_is_refused(read):
    [failure] = read("a.jsonl.gz", gzip.compress(b"\n" * (1 << 20)) * 10_000)
    assert "times its size" in failure


def test_json_numbers_lose_no_digit(read):
    [doc] = read("a.jsonl", '{"id": 123456789012345678901234, "text": "a", "x": NaN, "uri": "/x"}')
    assert (doc.id, doc.uri, doc.tags) == ("123456789012345678901234", "", {"x": None, "uri": "/x"})


def test_bad_lines_are_named_and_stop_no_other(read):
    lines = [
        '{"id": 1, "text": "é"}'.encode(),
        b'{"id": 2, "text": ',
        b"[1]",
        '{"id": 4, "text": "é"}'.encode("cp1252"),
        b'{"text": ' + b"[" * 100 + b"]" * 100 + b"}",
        b"[" * 100_000,
        b'"' + b"a" * MAX_RECORD_CHARACTERS + b'"',
        b'{"id": 8, "text": "last"}',
    ]
    first, *bad, last = read("a.jsonl", b"\n".join(lines))
    assert (first.text, last.text) == ("é", "last")
    causes = ["invalid JSON", "object", "encoding", "nest", "nest", "32 MiB"]
    for number, (failure, cause) in enumerate(zip(bad, causes, strict=True), 2):
        assert failure.startswith(f"a.jsonl:{number}: ") and cause in failure


def test_bad_rows_are_named(read):
    docs = plain(read("a.csv", 'id,text\n1,"two\nlines"\n2,ash,elm\n3,oak\n4,"open\n5,yew\n'))
    assert [docs[0][0], docs[2][0]] == ["1", "3"]
    assert docs[1].startswith("a.csv:4: it has 3 cells") and docs[3].startswith("a.csv:6: a quot")


def test_a_list_that_is_cut_short_gives_its_records_and_a_failure(read):
    first, failure = read("a.json", '[{"id": 1, "text": "ash"},\n{"id": 2, "te')
    assert first.id == "1" and "line 2" in failure


def test_an_accent_deep_in_a_large_file_decides_its_encoding(read):
    rows = "".join(f"{n},{'moss ' * 100}\n" for n in range(5000))
    docs = read("a.csv", f"id,text\n{rows}last,naïve café\n".encode("cp1252"))
    assert [doc.id for doc in docs[:-1]] == list(map(str, range(5000)))
    assert docs[-1].text == "naïve café"


def test_a_large_json_list_streams(read):
    records = [{"id": str(n), "text": "moss " * (n % 400)} for n in range(3000)]
    assert [doc.id for doc in read("a.json", json.dumps(records))] == [r["id"] for r in records]


@settings(max_examples=150)
@given(
    st.lists(st.lists(st.text('ab é,;|\t"\n', max_size=8), min_size=2, max_size=2), max_size=6),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_any_table_survives_a_round_trip(rows, delimiter, encoding, quoting):
    writer = csv.writer(saved := io.StringIO(), delimiter=delimiter, quoting=quoting)
    writer.writerows([["id", "text", "note"], *([n, *row] for n, row in enumerate(rows))])
    file, layout = (
        io.BytesIO(saved.getvalue().encode(encoding)),
        Layout(InputSpec(source="-"), True),
    )
    records = read_records(file, "csv", layout, lambda: None)
    assert [[r.text, r.tags.get("note", "")] for r in records] == [
        [cell.strip() for cell in row] for row in rows
    ]


def test_named_columns_decide_between_delimiters(read):
    docs = read("a.csv", "1;red chair;12,50\n2;desk;9,90\n", columns=["id", "text", "price"])
    assert plain(docs) == [("1", "red chair", {"price": 12.5}), ("2", "desk", {"price": 9.9})]


@pytest.mark.parametrize(
    "content",
    [
        "Title,Q3 report,,\n,,,\nid,text,a,b\n1,ash,5,6\n",
        "Title,Q3 report,,\nk,text,a,b\n1,ash,5,6\n",
        "Title,Q3 report\nid,text\n1,ash\n",
        ",text,kind\n0,ash,title\n",
    ],
)
def test_the_header_is_the_row_that_fits_best(read, content):
    assert [doc.text for doc in read("a.csv", content)] == ["ash"]


def test_an_export_with_a_title_gives_its_items_but_a_post_stays_whole(read):
    assert plain(read("a.json", json.dumps({"title": "Export", "items": OBJECTS}))) == EXPECTED
    [post] = read("a.json", json.dumps({"id": 1, "title": "Post", "comments": OBJECTS}))
    assert post.text == "Post"


def test_a_formula_with_no_value_is_reported(read, tmp_path):
    book = openpyxl.Workbook()
    for row in (["id", "text", "total"], [1, "ash"], [2, "elm", "=1+2"], [3, "oak", 3]):
        book.active.append(row)
    book.active["C2"].number_format = "0.00"
    (tmp_path / "in").mkdir()
    book.save(tmp_path / "in/a.xlsx")
    first, failure, last = read("in/a.xlsx")
    assert (first.tags, last.tags) == ({}, {"total": 3})
    for said in (failure, *read("in")):
        assert "C3" in said and "recalculate and save" in said


@pytest.mark.parametrize("gap", ["n/a", "#DIV/0!"])
def test_a_gap_among_numbers_is_null(read, tmp_path, gap):
    book = openpyxl.Workbook()
    for row in (["text", "n"], ["ash", 1234.5], ["elm", gap]):
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    for docs in (read("a.xlsx"), read("a.csv", f'text,n\nash,"1,234.5"\nelm,{gap}\n')):
        assert [doc.tags["n"] for doc in docs] == [1234.5, None]


def test_a_zero_byte_in_a_row_does_not_make_the_file_utf16(read):
    assert [doc.text for doc in read("a.csv", "n,text\n1\0,café\n")] == ["café"]
