import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from flowrt import Context, Document
from flowrt_executors.text_segmenter import TextSegmenter

WINDOW = 24


@pytest.fixture(scope="module")
def segmenter():
    made = TextSegmenter(max_tokens=WINDOW)
    made.open(Context())
    return made


def cut(segmenter, text, **fields):
    doc = Document(text=text, **fields)
    segmenter.process(doc)
    return doc.chunks


pieces = st.sampled_from(
    [
        "moss ",
        "Lighthouse. ",
        "\n\n",
        "\n# Title\n",
        "東京都",
        "。",
        "zxqvj" * 9,
        "a,b;",
        "é́",
        "\t",
        "🙂",
    ]
)


@given(st.lists(pieces | st.text(max_size=5), max_size=120).map("".join))
@example("moss " * 30_000 + "lighthouse")
@example("x" * 120_000)
@example(" " * 60_000 + "late")
def test_no_text_is_lost_and_every_chunk_fits_the_window(segmenter, text):
    chunks = cut(segmenter, text)
    assert "".join("".join(chunk.text for chunk in chunks).split()) == "".join(text.split())
    for chunk in chunks:
        assert text[chunk.tags["start"] : chunk.tags["end"]] == chunk.text
        assert len(segmenter.tokenizer.encode(chunk.text).ids) <= WINDOW


def test_cuts_fall_on_the_strongest_boundary(segmenter):
    first, second = "One two three four five six seven. " * 2, "Red green blue. " * 4
    assert [chunk.text for chunk in cut(segmenter, f"{first}\n\n{second}")] == [
        first.strip(),
        second.strip(),
    ]
    assert all(chunk.text.endswith(".") for chunk in cut(segmenter, "The cat sat down. " * 30))


def test_a_chunk_of_a_pdf_knows_its_page(segmenter):
    pages = ["First page. " * 9, "", "Third page. " * 2]
    chunks = cut(segmenter, "\f".join(pages), mime_type="application/pdf")
    assert {(chunk.text[:5], chunk.tags["page"]) for chunk in chunks} == {
        ("First", 1),
        ("Third", 3),
    }


def test_a_document_with_its_own_embedding_is_not_cut(segmenter):
    assert cut(segmenter, "moss " * 100, embedding=[1, 0]) == []
