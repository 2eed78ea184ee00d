"""Flows as a newcomer writes them: each is read as it was meant, or refused with line and fix."""

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from flowrt import Flow, FlowError, RunError
from flowrt.spec.loader import load_spec
from flowrt.spec.schema import SECTIONS
from flowrt.spec.source import keys_of
from support import INDEX_FLOW

OWN = """
    from pathlib import Path
    from flowrt import Encoder, Executor

    class Own(Executor):
        def __init__(self, size: int = 4, code: str = "", files: list[Path] = (), loose=None):
            self.given = size, code, files, loose

    class NoBase:
        def process(self, doc): ...
    class NoDoc(Executor):
        def process(self): ...
    class NoContext(Executor):
        def open(self): ...
    class NoEncode(Encoder): ...
    class NoQueries(Encoder):
        def encode(self, docs): ...
    class NoClassMethod(Executor):
        def identity(self, arguments): ...
    class OneChunk(Executor):
        level = "chunk"
    class Letters(Executor):
        tuning = frozenset("api_key")
    class Fussy(Executor):
        def __init__(self, share: float):
            raise ValueError("`share` must be at most 1")
    class Static(Executor):
        @staticmethod
        def process(doc, extra=1): ...
        @classmethod
        def sizing(cls, arguments, cores, read_only): ...
"""
POD = "pods:\n  - uses: own.py:Own\n"
WITH = f"{POD}    with:\n"
INPUT = "pods: [{}]\ninputs:\n  a:\n    source: x\n"


@pytest.fixture
def load(project):
    project.write("own.py", OWN)
    return lambda text, **variables: load_spec(project.write("flow.yml", text), variables)


@pytest.mark.parametrize(
    ("text", "line", "fix"),
    [
        # No YAML.
        ("pods:\n  - name: a\n  uses: Ranker", 3, "Check the indentation"),
        ("pods:\n  - name: a\n    uses:Ranker\n  - name: b", 3, "Put a space after"),
        ("pods:\n  - uses: own.py: Own", 2, "without a space"),
        ("pods:\n\t- uses: Ranker", 2, "spaces, not tabs"),
        ("```yaml\npods: [{}]\n```", 1, "Remove the Markdown fence"),
        ("pods: [{}]\n---\npods: [{}]", 2, "remove this `---`"),
        ("pods: [{}]\n\x07", 2, "U+0007"),
        (f"{POD}    with: {{code: ${{A:-x}}}}", 3, "needs quotes"),
        (f'{WITH}      code: "C:\\Users"', 4, "use single quotes"),
        (f'{WITH}      code: "\\UFFFFFFFF"', 4, "Use single quotes"),
        (f'{WITH}      code: "abc\n  - uses: Ranker', 4, "Close the quotes"),
        (f"{WITH}      code: query: ", 4, "Put the value in quotes"),
        (f"{INPUT}    include: *.pdf", 5, "Put the value in quotes"),
        # Another shape.
        ("", 1, "at least one pod"),
        ("!TextEncoder\nwith: {max_tokens: 9}", 1, "Name it in a pod's `uses`"),
        ("pods:\n  name: a\n  uses: Ranker", 1, "Start each pod with `- `"),
        ("pods:\n  - Ranker", 2, "`uses: 'Ranker'`"),
        ("pods:\n  - name: a\n    uses:", 3, "`uses` is empty"),
        ("pods:\n  - !Ranker", 2, "goes behind `uses:`"),
        ("pods:\n  - uses: {Ranker: {}}", 2, "as a tag"),
        ("pods:\n  - uses: BAAI/bge-small-en", 2, "a model under `with`"),
        ("pods: [{name: a}, {name: b}, {needs: 'a, b'}]", 1, "Write a list: `[a, b]`"),
        ("pods:\n  - name: my-pod\n  - needs: my-pod", 2, "letters, digits and underscores"),
        (f"{INPUT}    template: {{name}}", 5, "Put quotes around"),
        ("pods: [{}]\nreaders:\n  '*.x': _pass", 3, "turns `blob` into `text`"),
        # A key in the wrong place.
        (f"{POD}    size: 3", 3, "go under `with`"),
        (f"{WITH}      replicas: 2", 4, "move it out of `with`"),
        ("pods: [{}]\nprefetch: 3", 2, "a key of the flow's `with`"),
        # A wrong value, at its own line.
        (f"{POD}    replicas: two", 3, "a whole number, or 'auto'"),
        (f"{POD}    replicas: yes", 3, "it should be a number"),
        (f"{WITH}      size: true", 4, "it should be a number"),
        (f"{POD}    timeout: 30s", 3, "Seconds"),
        (f"{POD}    memory_limit: 512", 3, "add a unit"),
        (f"{POD}    shards: 200\n    replicas: 200", 4, "at most 1024"),
        (f"{POD}    env: {{A=1: x}}", 3, "`NAME: value`"),
        (f"{POD}    resources:\n      cpus: 1\n      gpu: 1", 5, "Did you mean `gpus`?"),
        (f"{POD}    placement: {{folder: /x}}", 3, "`labels` is missing"),
        (f"{INPUT}    types:\n      a: string\n      b: int", 7, "use string, number"),
        (f"{WITH}      files:\n        - a\n        - [b]", 6, "it should be text"),
        (f"{WITH}      loose: {10**30}", 4, "pass it as a string"),
        (f"{WITH}      code: ${{A:x}}", 4, "`${NAME:-default}`"),
        (f"{WITH}      code: ${{NOT_SET:-}}", 4, "`code` is empty"),
        (f"{WITH}      code: !env A", 4, "`${NAME}`"),
        # A class that could not work.
        ("pods: [uses: own.py:NoBase]", 1, "class NoBase(flowrt.Executor)"),
        ("pods: [uses: own.py:NoDoc]", 1, "def process(self, doc)"),
        ("pods: [uses: own.py:NoContext]", 1, "def open(self, context)"),
        ("pods: [uses: own.py:NoEncode]", 1, "encode(self, docs, queries)"),
        ("pods: [uses: own.py:NoQueries]", 1, "encode(self, docs, queries)"),
        ("pods: [uses: own.py:NoClassMethod]", 1, "@classmethod def identity"),
        ("pods: [uses: own.py:OneChunk]", 1, '"chunks"'),
        ("pods: [uses: own.py:Letters]", 1, "whole names"),
        # An order that could not work.
        ("pods:\n- uses: ChunkIndexer\n- uses: TextEncoder\n- uses: Ranker", 3, "Put it ahead"),
        ("pods:\n- uses: Ranker\n- uses: ChunkIndexer", 2, "Put it behind"),
    ],
)
def test_one_mistake_gets_one_message_with_its_line_and_fix(load, text, line, fix):
    with pytest.raises(FlowError) as raised:
        load(text)
    [problem] = raised.value.problems
    assert problem.line == line
    assert fix in problem.message


@pytest.mark.parametrize(
    "pods",
    [
        "[uses: own.py:Static]",
        "[uses: ChunkIndexer, uses: Ranker, uses: TextEncoder, uses: own.py:Own]",
        "[{uses: '${NOT_SET:-_pass}'}]",
    ],
)
def test_what_is_only_unusual_passes(load, pods):
    assert load(f"pods: {pods}").pods


def test_an_argument_that_only_its_executor_refuses_names_the_pods_line(project, load):
    spec = load("pods:\n- uses: own.py:Own\n- {name: b, uses: own.py:Fussy, with: {share: 2}}")
    with pytest.raises(RunError, match=r"flow.yml:3: b cannot start: .*at most 1"), Flow(spec):
        pass


@pytest.mark.parametrize("text", ["1.10", "0123", "12:30", "no", "True", "1e3", "0x1F", "2024"])
def test_text_counts_as_it_is_written(load, text):
    for written in (text, "$GIVEN"):
        keys = f"    version: {written}\n    env:\n      A: {written}\n"
        [pod] = load(f"{POD}{keys}    uses_with:\n      code: {written}", GIVEN=text).pods
        assert pod.options.version == pod.options.env["A"] == text
        assert pod.executor.recipe.arguments == {"code": text}


def test_numbers_are_decimal_and_other_values_keep_their_types(project, load):
    arguments = "{size: 010, files: [a.txt], loose: [1.50, yes, 007, null]}"
    [pod] = load(f"{POD}    env: {{A: }}\n    with: {arguments}").pods
    given = (10, "", [project.folder / "a.txt"], [1.5, True, "007", None])
    assert pod.executor.recipe.build().given == given
    assert pod.executor.identity["files"] == ["a.txt"]
    assert pod.options.env == {"A": ""}


def test_a_binary_value_is_decoded(load):
    [pod] = load(f"{POD}    with: {{code: !!binary aGk=}}").pods
    assert pod.executor.recipe.arguments == {"code": "hi"}


def test_a_path_with_a_null_character_is_refused(load):
    with pytest.raises(FlowError, match=":2: a path cannot hold a null"):
        load('pods: [{name: a}]\ninputs: {a: "x\\0y"}')


KEYS = sorted({name for model in SECTIONS.values() for name in keys_of(model)} | {"size", "code"})
SCALARS = st.sampled_from([None, True, 0, -1, 1.5, "", "a", "gateway", "own.py:Own", "$A", "\0"])
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner),
    max_leaves=4,
)
many = settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])


def loads_or_names_lines(load, text):
    try:
        assert load(text).pods
    except FlowError as error:
        assert error.problems
        assert all(1 <= each.line <= len(text.splitlines()) + 1 for each in error.problems)


@many
@given(st.data())
def test_any_value_under_any_key_loads_or_is_refused(load, data):
    pod, source, reader = {"uses": "own.py:Own"}, {"source": "a"}, {"uses": "own.py:Own"}
    flow = {"pods": [pod], "with": {}, "sql": {}, "inputs": {"a": source}, "readers": {"*": reader}}
    sections = [flow, flow["with"], pod, None, None, source, reader, flow["sql"]]
    choices = [(s, key) for s, model in zip(sections, SECTIONS.values()) for key in keys_of(model)]
    section, key = data.draw(st.sampled_from([each for each in choices if each[0] is not None]))
    section[key] = data.draw(VALUES)
    loads_or_names_lines(load, yaml.safe_dump(flow))


@many
@given(
    st.integers(0, len(INDEX_FLOW)), st.integers(0, 3), st.text(" \n:-{}[]!&*'\"$#<a1", max_size=3)
)
def test_any_slip_of_the_keyboard_loads_or_is_refused(load, at, removed, typed):
    loads_or_names_lines(load, INDEX_FLOW[:at] + typed + INDEX_FLOW[at + removed :])
