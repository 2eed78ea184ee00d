import os
import zipfile

import pytest
from aiohttp import web

from flowrt import Flow, FlowError, UsageError
from mock_services import serving


@pytest.fixture
def tree(tmp_path):
    names = ["a.txt", "b.MD", "c.py", "x.gif", "~$d.docx", ".hidden.txt", ".git/e.txt"]
    for name in [*names, "sub/f.txt", "sub/deep/g.md", "../outside/h.txt"]:
        path = tmp_path / "in" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(path.stem)
    return tmp_path / "in"


def texts(docs):
    return "".join(doc.text for doc in docs)


def test_a_folder_gives_its_known_and_visible_files(passing, tree):
    os.mkfifo(tree / "pipe.txt")
    os.utime(tree / "sub/deep/g.md", (0, 86400))
    reading = passing.read([f"notes={tree}"])
    docs = [write.doc for write in reading]
    assert [d.id for d in docs] == ["notes/a.txt", "notes/b.MD", "notes/sub/f.txt", docs[3].id]
    assert docs[3].uri == (tree / "sub/deep/g.md").as_uri()
    tags = {"folders": ["sub", "deep"], "type": "md", "modified": "1970-01-02T00:00:00Z"}
    assert docs[3].tags == tags
    assert reading.skipped == {".py": 1, ".gif": 1, "special files": 1}


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("in", {"include": ["*.md"]}, "bg"),
        ("in", {"include": ["*.py", "sub/*.txt"]}, "cf"),
        ("in", {"exclude": ["deep/", "/a.txt"]}, "bf"),
        ("in", {"limit": 3}, "abf"),
        ("in/*.txt", {}, "a"),
        ("in/**/*.txt", {}, "af"),
        ("in/s*", {}, "fg"),
    ],
)
def test_patterns_and_globs(read, tree, name, settings, expected):
    assert texts(read(name, **settings)) == expected


def test_links_stay_inside_and_loops_end(read, tree):
    (tree / "out").symlink_to("../outside")
    (tree / "out.txt").symlink_to("../outside/h.txt")
    (tree / "sub/loop").symlink_to("..")
    (tree / "self.txt").symlink_to("self.txt")
    (tree / "../outside/again").symlink_to(".")
    assert texts(read("in")) == "abfg"
    assert texts(read("in", follow_links=True)) == "abhhfg"


def test_a_name_that_is_not_unicode(read, tmp_path):
    [doc] = read(os.fsdecode(b"caf\xe9.txt"), "ash")
    assert doc.text == "ash" and doc.id.endswith("caf\\xe9.txt")


def test_overlapping_inputs_give_each_file_once(passing, tree):
    writes = passing.read([str(tree / "sub"), str(tree), str(tree / "a.txt")])
    assert texts(write.doc for write in writes) == "fgab"


def test_fsspec_urls(passing, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("docs/a.txt", "a")
        archive.writestr("docs/sub/b.md", "b")
        archive.writestr("rows.csv", "id,text\n1,c\n")
    for inner, expected in (("docs", "ab"), ("**/*.md", "b"), ("rows.csv", "c")):
        writes = passing.read([f"zip://{inner}::{tmp_path}/a.zip"])
        assert texts(write.doc for write in writes) == expected
    with pytest.raises(UsageError, match="does not exist"):
        passing.read([f"zip://nothing::{tmp_path}/a.zip"])


def test_a_side_table_adds_tags_by_path(read, tree):
    (tree / "meta.csv").write_text("Path,year\n./a.txt,2020\nsub\\f.txt,2021\n")
    docs = read("in", tags_from=str(tree / "meta.csv"))
    assert [doc.tags.get("year") for doc in docs] == [2020, None, 2021, None]


def test_the_manual_is_its_pages(passing):
    types = {write.doc.mime_type for write in passing.read(["flowrt://manual"])}
    assert types == {"text/markdown"}


def test_media_is_read_by_reference_when_a_pod_takes_it(project, tree):
    project.write(
        "pods.py", "from flowrt import Executor\nclass A(Executor): media_types = ('image/',)"
    )
    with Flow.load(project.write("flow.yml", "pods: [{uses: 'pods.py:A'}]"), lazy=True) as flow:
        [before] = (write.doc for write in flow.read([str(tree / "x.gif")]))
        (tree / "x.gif").write_text("y")
        [after] = (write.doc for write in flow.read([str(tree / "x.gif")]))
    assert (before.uri, before.mime_type) == ((tree / "x.gif").as_uri(), "image/gif")
    assert (before.text, before.blob) == ("", None)
    assert before.tags["checksum"] != after.tags["checksum"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_named_inputs_in_a_flow_however_it_is_saved(project, encoding):
    project.write("data/café.csv", "sku,name\n1,ash\n")
    text = """
    inputs:
      trees: {source: data/café.csv, collection: wood, id_field: sku, text_fields: name}
      all: data/*.txt
    pods: [{name: nothing}]
    """
    (project.folder / "flow.yml").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    with Flow.load(project.folder / "flow.yml", lazy=True) as flow:
        for named in ([], ["trees"]):
            [write] = flow.read(named)
            assert (write.input, write.doc.key, write.doc.text) == ("trees", ("wood", "1"), "ash")


def test_a_pasted_flow(project):
    assert (
        Flow.load(project.write("a.yml", "pods:\n\xa0 -\xa0name:\xa0x\n")).spec.pods[0].name == "x"
    )
    for text, cause in (("pods:\n\t- name: x\n", "not tabs"), ("```yaml\npods: []\n```", "fence")):
        with pytest.raises(FlowError, match=cause):
            Flow.load(project.write("a.yml", text))


def test_mistakes_in_inputs_and_readers_have_their_lines(project):
    flow = project.write(
        "flow.yml",
        """
        inputs:
          a:
            source: a.csv
            id_feild: sku
            types: {n: int}
        readers:
          "*.pdf": ocr.py:Ocr
        pods: [{name: nothing}]
        """,
    )
    with pytest.raises(FlowError) as raised:
        Flow.load(flow)
    assert [problem.line for problem in raised.value.problems] == [4, 5, 7]
    assert "Did you mean `id_field`?" in str(raised.value)


def test_urls_that_differ_in_their_query_need_names(passing):
    async def handle(request):
        return web.Response(text=f"text\n{request.query['gid']}\n")

    with serving(handle) as url:
        first, second = (f"{url}/e.csv?gid={n}" for n in (1, 2))
        with pytest.raises(UsageError, match="NAME=URL"):
            passing.inputs([first, second])
        assert texts(write.doc for write in passing.read([f"a={first}", f"b={second}"])) == "12"


def test_a_refused_download_shows_and_stores_no_signature(synced):
    async def handle(request):
        return web.Response(text="text\nash\n", status=200 if request.method == "HEAD" else 403)

    with serving(handle) as url, synced.open() as flow:
        report = flow.sync([f"{url}/x.{type}?sig=SESAME" for type in ("csv", "txt")])
        retried = flow.retry()
    assert report.failed == retried.failed == 2
    for failure in report.failures:
        assert failure.error.startswith("it cannot be read: 403") and "SESAME" not in failure.error
    assert not [p for p in flow.workspace.rglob("*") if p.is_file() and b"SESAME" in p.read_bytes()]


def test_a_password_with_a_slash_is_refused_and_not_shown(passing):
    with pytest.raises(UsageError, match="%2F") as raised:
        passing.inputs(["memory://me:SESAME/1@store/notes"])
    assert "SESAME" not in str(raised.value)
