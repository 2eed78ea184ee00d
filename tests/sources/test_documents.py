import gzip
import io
import zipfile

import docx
import openpyxl
import pptx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pptx.chart.data import CategoryChartData
from pptx.enum.chart import XL_CHART_TYPE

from flowrt.sources.formats import MAX_TEXT_BYTES


def pdf(*pages, trailer=""):
    """A minimal PDF with one line of text a page. PDFium rebuilds its cross-reference table."""
    kids = " ".join(f"{4 + 2 * n} 0 R" for n in range(len(pages)))
    objects = [
        "<</Type/Catalog/Pages 2 0 R>>",
        f"<</Type/Pages/Kids[{kids}]/Count {len(pages)}>>",
        "<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>",
    ]
    for n, text in enumerate(pages):
        drawing = f"BT /F 12 Tf 20 50 Td ({text}) Tj ET" if text else "0 0 9 9 re f"
        objects += [
            f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 300 99]/Contents {5 + 2 * n} 0 R"
            "/Resources<</Font<</F 3 0 R>>>>>>",
            f"<</Length {len(drawing)}>>stream\n{drawing}\nendstream",
        ]
    body = "".join(f"{n} 0 obj\n{each}\nendobj\n" for n, each in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer<</Root 1 0 R{trailer}>>\n%%EOF".encode()


def saved(document):
    document.save(buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
@pytest.mark.parametrize("text", ["naïve", "£5", "It’s a “café”.\nZoë paid 5 €.\n"])
def test_text_reads_the_same_in_each_encoding(read, encoding, text):
    for newline in ("\n", "\r\n", "\r"):
        [doc] = read("note.txt", text.replace("\n", newline).encode(encoding))
        assert doc.text == text


POLISH = "Proszę przesłać zamówienie do środy, bo później będę już w Łodzi."
RUSSIAN = "Привет, как дела? Завтра мы обсудим новый договор."
JAPANESE = "これは日本語のテキストです。明日の会議は十時からです。"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (POLISH, "cp1250"),
        (POLISH, "iso8859-2"),
        ("Příští týden přijede ředitel a přiveze čerstvé zboží.", "cp1250"),
        ("Yarın sabah İstanbul'da buluşalım, çünkü işimiz çok.", "cp1254"),
        (RUSSIAN, "cp1251"),
        (RUSSIAN, "koi8-r"),
        ("Καλημέρα, η συνάντηση είναι αύριο το πρωί.", "cp1253"),
        (JAPANESE, "shift_jis"),
        (JAPANESE, "euc_jp"),
        ("明天上午十点开会，请大家准时参加。", "gbk"),
        ("내일 오전 열 시에 회의가 있습니다.", "cp949"),
        ("Questa non è una tabella né una vista.", "cp1252"),
        ("25°C ± 2, 3 m², ½ cup, 5 µg", "cp1252"),
        ("Þórður Guðmundsson; Kasaï; São Paulo; Limbažu", "cp1252"),
    ],
)
def test_a_code_page_is_recognised(read, text, encoding):
    padding = "plain\n" * 50_000
    assert read("note.txt", text.encode(encoding))[0].text == text
    assert read("long.txt", (padding + text).encode(encoding))[0].text == padding + text
    assert read("rows.csv", f'id,text\n1,"{text}"\n'.encode(encoding))[0].text == text


def test_a_code_page_that_cannot_be_told_is_reported_until_it_is_named(read):
    text = "ЖКХЦЩ"
    [failure] = read("note.txt", text.encode("cp1251"))
    assert failure.startswith("note.txt: ") and "--encoding" in failure
    assert read("note.txt", encoding="cp1251")[0].text == text
    assert read("unicode.txt", text, encoding="cp1251")[0].text == text


@pytest.mark.parametrize(
    "text",
    [
        "Pomoćnu datoteku nije moguće otvoriti jer ju je drugi korisnik već zaključao.",
        "A kiválasztott betűméret túl nagy, ezért az előző beállítás marad érvényben.",
        "Datoteke ni mogoče odpreti, ker jo je nekdo že zaklenil. Poskusite znova čez pol ure.",
    ],
)
def test_a_central_european_line_is_not_taken_for_western(read, text):
    assert read("a.txt", text.encode("cp1250"))[0].text == text


def test_a_close_call_shows_both_readings(read):
    [failure] = read("a.txt", "Errore: è necessario".encode("cp1252"))
    assert "è necessar" in failure and "(cp1252)" in failure and "--encoding" in failure


def test_front_matter_becomes_tags(read):
    [doc] = read(
        "a.md", "\ufeff---\r\ntitle: Moss\r\non: 2024-03-05\r\ntags: [a, b]\r\n---\r\nBody"
    )
    assert doc.text == "Moss\n\nBody"
    assert (doc.tags["on"], doc.tags["tags"], doc.tags["type"]) == ("2024-03-05", ["a", "b"], "md")


def test_codes_in_front_matter_stay_as_typed(read):
    [doc] = read("a.md", "---\nagent: 007\ncountry: NO\nat: 12:30\nn: 3\ndraft: true\n---\nx")
    assert [doc.tags[name] for name in ("agent", "country", "at", "n", "draft")] == [
        *("007", "NO", "12:30", 3, True)
    ]


def test_prose_between_rules_is_no_front_matter(read):
    text = "---\nJust words.\n---\nMore."
    assert read("a.md", text)[0].text == text


def test_front_matter_that_expands_without_end_is_refused(read):
    levels = "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 30))
    [failure] = read("a.md", f"---\na0: &a0 x\n{levels}---\nx")
    assert "front matter" in failure


def test_html_gives_its_visible_text_and_metadata(read):
    [doc] = read(
        "a.html",
        """<html lang=en><title>Tea &amp; cake</title><meta name=Keywords content="a, b">
        <style>p {}</style><h1>Menu</h1><p>Green <b>t</b>ea,
        hot<br>or cold<script>alert(1)</script><table><tr><td>1<td>2<tr><td>3</table>
        <pre>x\ny</pre>""",
    )
    assert doc.text == "Tea & cake\n\nMenu\n\nGreen tea, hot\nor cold\n\n1 2\n3\n\nx\ny"
    assert (doc.tags["keywords"], doc.tags["lang"]) == (["a", "b"], "en")


def test_html_follows_its_declared_encoding(read):
    assert read("a.html", "<meta charset=koi8-r>Привет".encode("koi8-r"))[0].text == "Привет"


def test_html_that_nests_without_end_is_refused(read):
    assert "nest" in read("a.html", "<div>" * 500_000)[0]
    assert read("a.html", "<div><p>a</div>" * 6000)[0].text.count("a") == 6000


def test_pdf_pages_are_parted_by_form_feeds(read):
    [doc] = read("a.pdf", pdf("First page", "", "Third page"))
    assert doc.text.split("\f") == ["First page", "", "Third page"]
    assert doc.mime_type == "application/pdf"


def test_scanned_and_encrypted_pdfs_are_reported_as_such(read):
    assert "scanned" in read("a.pdf", pdf("", ""))[0]
    key = "<" + "ab" * 32 + ">"
    lock = f"/ID[<00><00>]/Encrypt<</Filter/Standard/V 1/R 2/P -4/O{key}/U{key}>>"
    assert "encrypted" in read("b.pdf", pdf("Secret", trailer=lock))[0]


def test_docx_keeps_paragraphs_and_tables_in_order(read):
    document = docx.Document()
    document.add_heading("Plan")
    document.add_table(1, 2).cell(0, 1).text = "in a cell"
    document.add_paragraph("After ").add_run("it.").bold = True
    document.sections[0].footer.paragraphs[0].text = "Footer"
    [doc] = read("a.docx", saved(document))
    assert doc.text.split() == ["Plan", "in", "a", "cell", "After", "it.", "Footer"]


def test_pptx_gives_groups_tables_and_notes(read):
    deck = pptx.Presentation()
    slide = deck.slides.add_slide(deck.slide_layouts[5])
    slide.shapes.title.text = "Title"
    slide.shapes.add_group_shape().shapes.add_textbox(0, 0, 9, 9).text = "Grouped"
    slide.shapes.add_table(1, 1, 0, 0, 9, 9).table.cell(0, 0).text = "Cell"
    slide.notes_slide.notes_text_frame.text = "Note"
    assert read("a.pptx", saved(deck))[0].text.split() == ["Title", "Grouped", "Cell", "Note"]


def test_a_table_in_a_folder_is_one_document_unless_declared(read, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.csv").write_text("id,text\n1,ash\n2,elm\n")
    (tmp_path / "in/b.json").write_text('{"name": "caf\\u00e9"}')
    pq.write_table(pa.table({"tree": ["oak"]}), tmp_path / "in/c.parquet")
    book = openpyxl.Workbook()
    book.active.append(["yew", 3])
    book.save(tmp_path / "in/d.xlsx")
    others = ['{"name": "café"}', "tree\noak", "Sheet\nyew\t3\n"]
    assert [doc.text for doc in read("in")] == ["id,text\n1,ash\n2,elm\n", *others]
    assert [doc.text for doc in read("in", records=["*.csv"])] == ["ash", "elm", *others]


def test_gzip_around_text(read):
    [doc] = read("a.md.gz", gzip.compress(b"# Fern"))
    assert (doc.text, doc.mime_type) == ("# Fern", "text/markdown")


@pytest.mark.parametrize("name", ["a.pdf", "a.docx", "a.pptx", "a.txt", "a.txt.gz"])
def test_a_damaged_file_is_reported_by_name(read, name):
    content = gzip.compress(b"fern" * 99)[:-9] if name.endswith("gz") else b"PK\3\4\0\0" * 9
    [failure] = read(name, content)
    assert failure.startswith(f"{name}: ")


def test_bombs_are_refused(read):
    megabyte = b"a" * (1 << 20)
    assert "128 MiB" in read("a.txt.gz", gzip.compress(megabyte) * 10_000)[0]
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("word/document.xml", megabyte)
        archive.filelist[0].file_size = MAX_TEXT_BYTES + 1
    assert "128 MiB" in read("a.docx", buffer.getvalue())[0]


@pytest.mark.parametrize("bom", ["", "\ufeff"])
def test_a_stray_byte_does_not_garble_utf8(read, bom):
    [doc] = read("a.txt", f"{bom}Café Müller: it".encode() + b"\x92s")
    assert doc.text == "Café Müller: it’s"


@pytest.mark.parametrize("tag", ["<title/>", '<script src="a/b.js" />', "<style/>", "<textarea/>"])
@pytest.mark.parametrize(("name", "start"), [("a.xhtml", ""), ("a.html", '<?xml version="1.0"?>')])
def test_xhtml_closes_its_self_closed_elements(read, tag, name, start):
    [doc] = read(name, f"{start}<html><head>{tag}</head><body>Ash<br/>Elm</body></html>")
    assert doc.text == "Ash\nElm"


@pytest.mark.parametrize("name", ["a.log", "a.md"])
def test_terminal_colours_do_not_stick_to_words(read, name):
    assert read(name, "\x1b[1;31mERROR\x1b[0m disk full")[0].text == "ERROR disk full"


def test_an_escaped_emoji_in_front_matter_is_whole(read):
    assert read("a.md", '---\nmood: "\\ud83d\\ude00"\n---\nx')[0].tags["mood"] == "😀"


def test_the_title_of_a_chart_is_read(read):
    slides, data = pptx.Presentation(), CategoryChartData()
    data.categories = ["Ash"]
    data.add_series("Height", [3])
    shapes = slides.slides.add_slide(slides.slide_layouts[6]).shapes
    chart = shapes.add_chart(XL_CHART_TYPE.PIE, 0, 0, 9, 9, data).chart
    chart.chart_title.text_frame.text = "Trees by height"
    assert read("a.pptx", saved(slides))[0].text.strip() == "Trees by height"


def test_one_polish_letter_within_a_word_rules_out_windows_1252(read):
    text = "Składnia: polecenie [OPCJA] PLIK"
    assert read("a.txt", text.encode("cp1250"))[0].text == text
    assert read("a.txt", "40 m³h".encode("cp1252"))[0].text == "40 m³h"
