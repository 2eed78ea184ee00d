import pytest

from flowrt.spec.variables import Variables


@pytest.mark.parametrize(
    ("text", "expanded", "unset"),
    [
        ("${SET:-${NOT_SET:-2}}", "1", []),
        ("${NOT_SET:-${SET:-2}}/x", "1/x", []),
        ("${NOT_SET:-${EMPTY:-2}}", "2", []),
        ("${NOT_SET:-${NOR_THIS}}", "", ["NOR_THIS"]),
        ("${SET:-{name}: {text}}", "1", []),
        ("${NOT_SET:-{name}: {text}}", "{name}: {text}", []),
        ("${NOT_SET:-pa$$WORD}", "pa$$WORD", []),
    ],
)
def test_a_default_may_hold_braces_and_variables(text, expanded, unset):
    assert Variables({"SET": 1, "EMPTY": ""}, {}).expand(text) == (expanded, unset)


def test_references_that_never_close_stay_text():
    text = "${A:-" * 200_000
    assert Variables({}, {}).expand(text) == (text, [])
