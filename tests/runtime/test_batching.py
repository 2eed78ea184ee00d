from hypothesis import given
from hypothesis import strategies as st

from flowrt import Context, Document, Encoder
from flowrt.batch import Batch
from flowrt.document import weigh
from flowrt.runtime.batching import Limits, cut
from flowrt.runtime.runner import Runner


@given(
    st.lists(st.integers(0, 300)),
    st.builds(Limits, st.integers(1, 9), *[st.none() | st.integers(1, 900)] * 2),
    st.booleans(),
)
def test_every_item_is_in_one_call_within_the_limits(lengths, limits, by_length):
    items = [Document(text="x" * length) for length in lengths]
    calls = cut(items, limits, lambda doc: len(doc.text), by_length)
    flat = [item for call in calls for item in call]
    assert flat == (sorted(items, key=lambda doc: -len(doc.text)) if by_length else items)
    for call in calls:
        used = len(call), sum(len(doc.text) for doc in call), sum(map(weigh, call))
        assert len(call) == 1 or all(not most or n <= most for n, most in zip(used, limits))


def test_an_encoder_gets_full_calls_of_like_lengths_across_requests():
    calls = []

    class Lengths(Encoder):
        def encode(self, docs, queries):
            calls.append([len(doc.text) for doc in docs])
            return [[len(doc.text)] for doc in docs]

    lengths = [[1, 90, 2], [91, 3, 92]]
    requests = [[Document(text="x" * length) for length in each] for each in lengths]
    requests[1].append(Document(text="known", embedding=[5]))
    runner = Runner(Lengths(), 3, lambda: None, Context())
    parts = runner.run("process", [Batch.of(docs) for docs in requests])
    assert calls == [[92, 91, 90], [3, 2, 1]]
    vectors = [[doc.embedding[0] for doc in part.batch.documents()] for part in parts]
    assert vectors == [[1, 90, 2], [91, 3, 92, 5]]
