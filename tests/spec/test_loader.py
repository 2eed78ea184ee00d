from pathlib import Path

import pytest

from flowrt import FlowError
from flowrt.spec.loader import load_spec

OWN = """
    import enum
    from pathlib import Path
    from flowrt import Executor

    class Colour(enum.Enum):
        RED = "red"

    class Own(Executor):
        def __init__(self, dim: int = 4, code: str = "", file: Path | None = None,
                     colour: Colour = Colour.RED, size: tuple[int, int] = (1, 1)):
            self.given = dim, code, file, colour.name, size

    class Either(Executor):
        def __init__(self, model: str | Path):
            self.model = model

    class Needy(Executor):
        def __init__(self, url: str): ...
"""


@pytest.fixture
def load(project):
    project.write("own.py", OWN)
    return lambda text, **variables: load_spec(project.write("flow.yml", text), variables)


@pytest.fixture
def problems(load):
    def problems(text):
        with pytest.raises(FlowError) as raised:
            load(text)
        return [(Path(each.file).name, each.line, each.message) for each in raised.value.problems]

    return problems


def test_every_mistake_is_reported_at_once_with_line_and_nearest_name(problems):
    found = problems("""
        !Flow
        with: {prefech: 4}
        pods:
          - name: cut
            uses: own.py:Own
            shrads: 3
            with: {dimm: 8}
          - name: embed
            uses: TextEncodr
            replicas: $NOT_SET_ANYWHERE
          - name: lost
            uses: onw.py:Own
            polling: some
          - name: needy
            uses: own.py:Needy
            needs: embed
    """)
    expected = [
        (2, "unknown key `prefech`. Did you mean `prefetch`?"),
        (6, "unknown key `shrads`. Did you mean `shards`?"),
        (7, "Own has no argument `dimm`. Did you mean `dim`?"),
        (9, "unknown executor `TextEncodr`. Did you mean `TextEncoder`?"),
        (10, "`NOT_SET_ANYWHERE` is not set"),
        (11, "nothing consumes `lost`"),
        (12, "onw.py does not exist. Did you mean `own.py`?"),
        (13, "`polling` is 'some'"),
        (15, "Needy needs the argument `url`"),
    ]
    assert [line for _, line, _ in found] == [line for line, _ in expected]
    for (_, _, message), (_, part) in zip(found, expected):
        assert part in message


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        ("pods:\n- {name: a, needs: b}\n- {name: b, needs: a}", 2, "need each other"),
        ("pods:\n- {name: a, needs: a}", 2, "a -> a"),
        ("pods:\n- {name: encode}\n- {needs: encoder}", 3, "Did you mean `encode`?"),
        ("pods:\n- {name: a}\n- {name: a}", 3, "the name `a` is taken"),
        ("pods:\n- name: a\n  name: b", 3, "appears twice"),
        ("pods:\n- {name: ../a}", 2, "only letters, digits and underscores"),
        ("pods:\n- {uses: own.py:Own, with: {dim: many}}", 2, "`dim` is 'many'"),
        ("pods:\n- {uses: own.py:Onw}", 2, "Did you mean `Own`?"),
        ("pods:\n- {uses: no_such_module:Own}", 2, "cannot be imported"),
        ("pods:\n- {shards: 0}", 2, "greater than or equal to 1"),
        ("pods:\n- just text", 2, "expected keys and values"),
        ("version: 2\npods: [{}]", 1, "`version` is 2"),
        ("pods: [\n", 1, "invalid YAML"),
        ("", 1, "at least one pod"),
        ("pods: !!python/object/apply:os.getcwd []", 1, "at least one pod"),
        ("pods: &loop [*loop]", 1, "nest at most"),
    ],
)
def test_a_mistake_is_named(problems, text, line, message):
    assert any(at == line and message in said for _, at, said in problems(text)), problems(text)


def test_a_mistake_in_an_executor_file_names_that_file(project, problems):
    project.write("parts/own.yml", "!Own\nmetas: {py_modules: ../own.py}\nwith:\n  dimm: 3\n")
    assert problems("pods: [{uses: parts/own.yml}]")[0][:2] == ("own.yml", 4)


def test_a_syntax_error_in_a_python_file_is_a_mistake_of_the_flow(project, problems):
    project.write("broken.py", "def (:\n")
    assert "SyntaxError" in problems("pods: [{uses: 'broken.py:X'}]")[0][2]


def test_pods_may_be_a_list_or_a_mapping_and_may_need_a_later_one(load):
    listed = load("pods: [{name: a}, {name: b}, {name: c, needs: [a, b]}]")
    mapped = load("pods: {b: {needs: a}, a: {needs: gateway}, c: {needs: [a, b]}}")
    for spec in (listed, mapped):
        assert {pod.name: pod.needs for pod in spec.pods} == {
            "a": ("gateway",),
            "b": ("a",),
            "c": ("a", "b"),
        }
        assert spec.pods[-1].name == "c"


@pytest.mark.parametrize(
    "pod",
    [
        "uses: own.py:Own\n  with: {dim: 9}",
        "uses: Own\n  py_modules: own.py\n  with: {dim: 9}",
        "uses: !Own {with: {dim: 9}, py_modules: [own.py]}",
        "uses: parts/own.yml",
        "uses: parts/own.yml\n  with: {dim: 9}",
    ],
)
def test_every_way_to_name_an_executor_builds_it(project, load, pod):
    project.write("parts/own.yml", "!Own\nmetas: {py_modules: ../own.py}\nwith: {dim: 9}\n")
    assert load(f"pods:\n- {pod}").pods[0].executor.recipe.build().given[0] == 9


def test_arguments_get_their_declared_types_and_paths_follow_the_file(project, load):
    text = "pods:\n- uses: own.py:Own\n  with: {dim: $DIM, code: $CODE, file: a.db, size: [2, 3]}"
    built = load(text, DIM=7, CODE="007").pods[0].executor.recipe.build()
    assert built.given == (7, "007", project.folder / "a.db", "RED", (2, 3))


def test_a_variable_comes_from_set_then_the_environment_then_its_default(load, monkeypatch):
    text = "pods:\n- shards: ${COUNT:-2}"
    assert load(text).pods[0].options.shards == 2
    monkeypatch.setenv("COUNT", "3")
    assert load(text).pods[0].options.shards == 3
    assert load(text, COUNT=4).pods[0].options.shards == 4


def test_a_variable_stays_one_value(load):
    spec = load("pods:\n- uses: own.py:Own\n  with:\n    code: $CODE", CODE="a: [b\nshards: 9")
    assert spec.pods[0].executor.recipe.arguments == {"code": "a: [b\nshards: 9"}


def test_the_fingerprint_follows_arguments_and_source_but_not_scale(project, load):
    def fingerprint(more=""):
        return load(f"pods: [{{uses: own.py:Own, {more}}}]").pods[0].executor.fingerprint

    plain, versioned = fingerprint(), fingerprint("version: 1")
    assert fingerprint("replicas: 4, batch_size: 2, with: {dim: 4}") == plain
    assert fingerprint("with: {dim: 5}") != plain
    project.write("own.py", OWN + "    # a comment\n")
    assert fingerprint() != plain
    assert fingerprint("version: 1") == versioned


def test_a_name_or_a_path_is_a_path_if_it_exists(project, load):
    pods = load("pods: [{uses: own.py:Either, with: {model: $M}}]", M="own.py").pods
    assert pods[0].executor.recipe.build().model == project.folder / "own.py"
    pods = load("pods: [{uses: own.py:Either, with: {model: $M}}]", M="hub/name").pods
    assert pods[0].executor.recipe.build().model == "hub/name"


def test_a_package_adds_an_executor_by_one_entry_point(project, load, monkeypatch):
    # The names are known before the package is.
    load("pods: [uses: Ranker]")
    project.write("site/third_party.py", OWN)
    project.write("site/third-1.dist-info/METADATA", "Name: third\nVersion: 1\n")
    entry = "[flowrt.executors]\nTheirs = third_party:Own\n"
    project.write("site/third-1.dist-info/entry_points.txt", entry)
    monkeypatch.syspath_prepend(project.folder / "site")
    [pod] = load("pods: [{uses: Theirs, with: {dim: 9}}]").pods
    assert pod.executor.recipe.build().given[0] == 9
