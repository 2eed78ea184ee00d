import pytest
import tiny_models

from flowrt import Context, Document
from flowrt.runtime.planner import needs_behind
from flowrt.spec.loader import load_spec
from flowrt_executors.reranker import CrossEncoderReranker

PASSAGES = ["cat sleeps", "oil prices rose", "rose", "oil " * 500, "prices", "cat"]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    import torch

    folder = tmp_path_factory.mktemp("reranker")
    config = tiny_models.TEXT | {"num_labels": 1, "initializer_range": 0.3}
    model, tokenizer = tiny_models.save(folder, "BertForSequenceClassification", **config)
    tokenizer.enable_truncation(16)

    def score(query, passage):
        pair = tokenizer.encode(query, passage)
        logits = model(torch.tensor([pair.ids]), token_type_ids=torch.tensor([pair.type_ids]))[0]
        return logits.sigmoid().item()

    reranker = CrossEncoderReranker(folder, depth=4, precision="fp32")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        reranker.open(Context())
    return reranker, score


def query(**fields):
    matches = [
        Document(id=n, text="the whole document", chunks=[Document(text=passage)], score=9 - n)
        for n, passage in enumerate(PASSAGES)
    ]
    return Document(matches=matches, **fields)


def test_the_best_matches_take_the_models_order_and_the_rest_follow(tiny):
    reranker, score = tiny
    doc = query(text="oil prices")
    reranker.search([doc])
    expected = sorted(((score(doc.text, PASSAGES[n]), str(n)) for n in range(4)), reverse=True)
    assert [match.id for match in doc.matches] == [*(id for _, id in expected), "4", "5"]
    scores = [match.score for match in doc.matches]
    assert scores[:4] == pytest.approx([value for value, _ in expected], abs=1e-4)
    assert 0 > scores[4] > scores[5]


@pytest.mark.parametrize("fields", [{"id": "7"}, {"text": "oil", "parameters": {"sort": "year"}}])
def test_a_query_with_no_text_or_with_an_order_of_its_own_is_left_alone(tiny, fields):
    doc = query(**fields)
    tiny[0].search([doc])
    assert [match.score for match in doc.matches] == [9, 8, 7, 6, 5, 4]


@pytest.mark.parametrize(("arguments", "keep"), [("{}", 20), ("{depth: 35}", 35)])
def test_the_ranker_ahead_keeps_as_many_as_are_reordered(project, arguments, keep):
    reranker = f"  - {{name: rerank, uses: CrossEncoderReranker, with: {arguments}}}\n"
    spec = load_spec(project.write("flow.yml", project.query_flow.read_text() + reranker))
    [ranker] = [pod for pod in spec.pods if pod.name == "ranker"]
    assert needs_behind(spec, ranker, away=()).needs_matches == keep
