import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, pre_tokenizers

from flowrt_executors import token_starts
from flowrt_executors.models import DEFAULT_TEXT_MODEL, ModelFiles


@pytest.fixture(scope="module", params=["bert", "spaces are tokens", "a token takes its space"])
def tokenizers(request):
    tokenizer = ModelFiles(DEFAULT_TEXT_MODEL).tokenizer()
    if request.param == "spaces are tokens":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    elif request.param == "a token takes its space":
        tokenizer.add_special_tokens([AddedToken("<mask>", lstrip=True)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(token_starts, "_REMEMBERED_CHARACTERS", 500)
        yield tokenizer, token_starts.TokenStarts(tokenizer)


WORDS = ["moss", "Lighthouse.", "zxqvj" * 30, "東京", "한글", "İ", "[SEP]", "<mask>", "🙂"]
pieces = st.sampled_from([*WORDS, " ", " ", "\n", "\t", "\xa0", "\0", "\x1f", "\u0301", "\u200b"])


@given(st.lists(pieces | st.text(max_size=3), max_size=30).map("".join))
def test_they_are_the_tokenizers_own(tokenizers, text):
    tokenizer, starts = tokenizers
    spans = tokenizer.encode(text, add_special_tokens=False).offsets
    assert starts(text).tolist() == [start for start, _ in spans]
