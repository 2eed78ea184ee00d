import pytest
from hypothesis import given
from hypothesis import strategies as st
from searching import find, ids, indexed

from flowrt import Document, Flow
from flowrt.store.terms import MAX_CLAUSES, Analyzer

TEXTS = {
    "cafe": "Le CAFÉ de Łódź, Straße 5, İstanbul",
    "decomposed": "a nai\u0308ve co\u00adoperative ｆｕｌｌ ﬁeld",
    "order": "the state of the art",
    "disorder": "art of the state",
    "ends": "it ends with red",
    "starts": "fox starts it, running",
    "beijing": "我住在北京，喜欢机器学习。",
    "tokyo": "東京タワーでiPhoneを買いました",
    "north": "北方的京剧",
    "korean": "서울에서 삽니다",
    "thai": "ฉันชอบกินข้าว",
    "book": "यह किताब है",
    "scribe": "वह कातिब था",
    "arabic": "هذا كِتَاب",
    "russian": "Ёлка и йод",
    "greek": "ΟΔΌΣ 🚀",
}
FOUND = {
    "cafe": "cafe", "lodz": "cafe", "STRASSE": "cafe", "istanbul": "cafe",
    "naïve": "decomposed", "cooperative": "decomposed", "full field": "decomposed",
    '"state of the art"': "order", "“Art of the”": "disorder", '"red fox"': "",
    'art "state of"': "order", '"state of the art': "disorder order", "of the": "disorder order",
    "the runs": "starts", "fox AND (NOT* title:[": "starts",
    "北京": "beijing", "机器学习": "beijing", "南京": "", "タワー": "tokyo", "ﾀﾜｰ": "tokyo",
    "iphone": "tokyo", "剧": "north", "서울": "korean", "ข้าว": "thai",
    "किताब": "book", "كتاب": "arabic", "елка": "russian", "иод": "", "οδος": "greek",
    "🚀": "greek", "?!": "", '""': "",
}  # fmt: skip


def test_words_are_found_in_any_script(project):
    docs = [Document(id=id, text=text) for id, text in TEXTS.items()]
    with indexed(project, docs, shards=1) as flow:
        found = {text: " ".join(sorted(ids(flow, text, retrieval="keyword"))) for text in FOUND}
    assert found == FOUND


@pytest.mark.parametrize(("language", "expected"), [("german", ["a"]), ("none", [])])
def test_the_workspace_remembers_its_language(project, language, expected):
    docs = [Document(id="a", text="Die Häuser"), Document(id="b", text="Die Katze")]
    with indexed(project, docs, language=language) as flow:
        assert ids(flow, "Haus") == expected
        assert ids(flow, "die Katze") == (["b"] if expected else ["b", "a"])


@pytest.mark.parametrize(
    ("language", "word", "inflected", "unaccented"),
    [
        ("portuguese", "informações", "informação", "informacoes"),
        ("french", "mangée", "manger", "mangee"),
        ("spanish", "comía", "comer", "comia"),
    ],
)
def test_accented_endings_are_stemmed_and_may_be_left_out(
    project, language, word, inflected, unaccented
):
    texts = {"accented": f"zinc {word} gris", "bare": f"gris {unaccented}", "other": "zinc gris"}
    docs = [Document(id=id, text=text) for id, text in texts.items()]
    with indexed(project, docs, shards=1, language=language) as flow:
        assert "accented" in ids(flow, inflected, retrieval="keyword")
        for typed in (word, unaccented):
            assert sorted(ids(flow, typed, retrieval="keyword")) == ["accented", "bare"]
            assert ids(flow, f'"zinc {typed} gris"', retrieval="keyword") == ["accented"]


ENGLISH = Analyzer("english")


@pytest.mark.parametrize("analyzer", [ENGLISH, Analyzer("french")])
@given(st.text() | st.text('"“” aé1-_北ก\u0e49\0'))
def test_a_text_as_a_query_asks_only_for_its_own_terms(analyzer, text):
    terms = set(analyzer.terms(text).tolist())
    clauses = analyzer.clauses(text)
    assert bool(clauses) == bool(terms)
    assert all(terms.issuperset(clause.terms) for clause in clauses)


def test_a_huge_query_is_bounded():
    assert len(ENGLISH.clauses(" ".join(f"w{n}" for n in range(5000)))) == MAX_CLAUSES


def test_literal_matches_lead_a_hybrid_search_with_their_passages(project):
    manual = "Open the lid. " * 30 + "Order the spare part XK-4471-B by post. " + "Close it. " * 30
    docs = [Document(id="manual", text=manual)]
    docs += [Document(id=n, text=f"Part XK-{n}-B. Price 4471. Spare order.") for n in range(150)]
    with Flow.load(project.index_flow, project.workspace) as flow:
        flow.index(docs)
    with Flow.load(project.query_flow, project.workspace) as flow:
        for query in ("XK-4471-B", "what is the price of part xk-4471-b?", '"order the spare"'):
            best = find(flow, query)[0]
            assert best.id == "manual"
            assert 0 < best.score <= 1
            passage = best.chunks[0]
            assert passage.text == manual[passage.tags["start"] : passage.tags["end"]]
            assert "XK-4471-B" in passage.text


def test_the_end_of_a_long_text_with_no_sentence_break_is_found(project):
    for name in ("index.yml", "query.yml"):
        text = (project.folder / name).read_text()
        lines = [line for line in text.splitlines() if "chunk_seg" in line]
        segmenter = "  - {name: chunk_seg, uses: TextSegmenter, with: {max_tokens: 32}}"
        project.write(name, text.replace(lines[0], segmenter))
    with Flow.load(project.index_flow, project.workspace) as flow:
        flow.index([Document(id="long", text="moss " * 200 + "lighthouse")])
    with Flow.load(project.query_flow, project.workspace) as flow:
        for retrieval in ("dense", "keyword"):
            passage = find(flow, "lighthouse", retrieval=retrieval)[0].chunks[0]
            assert passage.text.endswith("lighthouse")
            assert len(passage.text.split()) <= 32
