"""Files that documents name."""

import zipfile

import xxhash
from PIL import Image
from snapshots.test_reindex import rebuild, snapshot_of

from flowrt import Document, Flow
from flowrt.snapshots import media
from flowrt.snapshots.restoring import restore
from flowrt.store.catalog import Catalog

FLOW = "{pods: [{name: doc_idx, uses: DocumentIndexer}]}"


def stored(workspace):
    with Catalog(workspace) as catalog:
        return {doc.id: doc for doc in catalog.documents(media=True)}


def write(project, docs):
    with Flow.load(project.write("keep.yml", FLOW), project.workspace, lazy=True) as flow:
        flow.index(docs)


def test_a_snapshot_cannot_name_a_file_that_it_does_not_know(project):
    private, picture = project.folder / "private", project.folder / "picture"
    checksum = {"checksum": xxhash.xxh3_128_hexdigest(b"pixels")}
    links = {
        "known": (picture.as_uri(), checksum),
        "guessed": (private.as_uri(), checksum),
        "bare": (private.as_uri(), {}),
        "nested": (f"FILE:{private.as_uri()}", {}),
    }
    write(
        project,
        [Document(id=n, uri=u, mime_type="image/png", tags=t) for n, (u, t) in links.items()],
    )
    snapshot = snapshot_of(project)
    private.write_text("not for the web")
    picture.write_text("pixels")
    restore(snapshot, project.folder / "restored", None, False)
    for name in ("copied", "redone"):
        rebuild(project, snapshot, project.folder / "keep.yml", name, redo=name == "redone")
    for name in ("restored", "copied", "redone"):
        assert {id: doc.uri for id, doc in stored(project.folder / name).items()} == {
            "known": picture.as_uri(),
            "guessed": str(private),
            "bare": str(private),
            "nested": f"/{private.as_uri()}",
        }


def test_a_sync_mends_a_link_that_was_cut(project):
    flow = project.write("cut.yml", FLOW.replace("[", "[{name: frames, uses: FrameSegmenter}, "))
    Image.new("RGB", (8, 8)).save(picture := project.write("pictures/a.png", ""))
    project.run("index", flow, "pictures")
    away = picture.rename(project.folder / "away")
    restore(snapshot_of(project), project.folder / "new", None, False)
    away.rename(picture)
    assert project.json("index", flow, "pictures", "-w", "new")["indexed"] == 1
    assert stored(project.folder / "new")[str(picture)].uri == picture.as_uri()


def test_media_from_a_remote_input_is_taken_and_other_links_are_not_followed(project):
    with zipfile.ZipFile(archive := project.folder / "all.zip", "w") as file:
        file.writestr("a.png", "pixels")
    uri, tags = f"zip://a.png::{archive}", {"checksum": xxhash.xxh3_128_hexdigest(b"pixels")}
    read = Document(id="read", uri=uri, mime_type="image/png", tags=tags)
    write(project, [read, read.copy(id="link", tags={})])
    restore(snapshot_of(project), project.folder / "new", None, False)
    blobs = {id: doc.blob for id, doc in stored(project.folder / "new").items()}
    assert blobs == {"read": b"pixels", "link": None}


def test_a_file_that_became_a_link_to_a_secret_is_left_out(project):
    (link := project.folder / "a.png").symlink_to(project.write("secret", "a password"))
    write(project, [Document(id="a", uri=link.as_uri(), mime_type="image/png")])
    assert "no image or video" in project.run("snapshot", "copy", status=3).stderr
    restore(snapshot_of(project), project.folder / "new", None, False)
    assert stored(project.folder / "new")["a"].blob is None


def test_files_count_towards_the_size_of_a_part(project, monkeypatch):
    monkeypatch.setattr(media, "SLICE_BYTES", 250)
    docs = []
    for n in range(7):
        (path := project.folder / f"{n}.bin").write_bytes(bytes([n]) * 100)
        docs += [Document(id=f"file{n}", uri=path.as_uri()), Document(id=f"text{n}", text="oil")]
    write(project, docs)
    snapshot = snapshot_of(project)
    assert [part.rows for part in snapshot.contents.tables["documents"]] == [6, 6, 2]
    restore(snapshot, project.folder / "restored", None, False)
    blobs = [doc.blob for doc in stored(project.folder / "restored").values()]
    assert blobs == [blob for n in range(7) for blob in (bytes([n]) * 100, None)]
