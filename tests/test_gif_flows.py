"""The shipped GIF flows, and their executor files under a flow written as Jina's are."""

import shutil

import numpy as np
import pytest
from media import encoded, picture, write_block_model, write_video

from flowrt import Document, DocumentError, Flow
from support import ROOT

JINA_INDEX = """
!Flow
version: '1'
with: {prefetch: 2, logserver: false}
pods:
  - {name: cut, uses: segment/segment.yml, shards: $WORKERS, read_only: true}
  - {name: see, uses: encode/encode.yml, shards: $WORKERS, read_only: true}
  - {name: frames, uses: index/chunk.yml, shards: $SHARDS}
  - {name: files, uses: index/doc.yml, shards: $SHARDS, needs: gateway}
  - {name: both, uses: _merge, needs: [files, frames], read_only: true}
"""
JINA_QUERY = """
!Flow
version: '1'
with: {read_only: true, rest_api: true}
pods:
  - {name: cut, uses: segment/segment.yml, shards: $WORKERS}
  - {name: see, uses: encode/encode.yml, shards: $WORKERS, timeout_ready: -1}
  - name: frames
    uses: index/chunk.yml
    shards: $SHARDS
    polling: all
    uses_after: index/_merge_matches_topk.yml
  - {name: rank, uses: index/rank.yml}
  - {name: files, uses: index/doc.yml}
"""


def clip(number):
    return [picture(10 * number + frame) for frame in range(4)]


@pytest.fixture
def gifs(project, monkeypatch):
    shutil.copytree(ROOT / "flows/gif", project.folder / "gif")
    monkeypatch.setenv("IMAGE_MODEL", str(write_block_model(project.folder / "model")))
    folder = project.folder / "media"
    folder.mkdir()
    for number in range(12):
        (folder / f"{number}.gif").write_bytes(encoded(clip(number)))
    return folder


def search(project, queries, flow="gif/query.yml", workspace="workspace", **options):
    with Flow.load(project.folder / flow, project.folder / workspace) as running:
        return [answer.matches for answer in running.search(queries, **options)]


def test_a_folder_is_indexed_by_reference_and_its_bad_files_fail_alone(project, gifs):
    write_video(gifs / "film.mp4", clip(20))
    (gifs / "empty.gif").touch()
    (gifs / "cut.gif").write_bytes(encoded(clip(1))[:500])
    (gifs / "huge.gif").write_bytes(b"GIF89a\xff\xff\xff\xff\0\0\0;")
    project.write("media/page.jpg", "<html>gone</html>")
    report = project.json("index", "gif/index.yml", "m=media", status=3)
    assert (report["indexed"], report["failed"]) == (13, 4)
    failed = {each["id"] for each in project.json_lines("failed", "--json")}
    assert failed == {"m/empty.gif", "m/cut.gif", "m/huge.gif", "m/page.jpg"}

    still = Document(blob=encoded([clip(7)[2].reduce(2)], "JPEG"))
    [by_still, by_gif, by_id] = search(
        project, [still, Document(blob=encoded(clip(20)[1:])), Document(id="m/3.gif")]
    )
    assert (by_still[0].id, by_still[0].uri) == ("m/7.gif", (gifs / "7.gif").as_uri())
    assert by_still[0].chunks[0].tags == {"frame": 2, "time": 0.5}
    assert (by_gif[0].id, by_gif[0].mime_type) == ("m/film.mp4", "video/mp4")
    assert len(by_id) == 10

    stored = b"".join(path.read_bytes() for path in project.workspace.rglob("*") if path.is_file())
    assert np.asarray(clip(7)[2]).tobytes()[:200] not in stored
    assert b"GIF89a" not in stored


def test_a_changed_file_is_found_as_it_is_now(project, gifs):
    project.run("index", "gif/index.yml", "m=media")
    (gifs / "0.gif").write_bytes(encoded([*clip(0)[:2], *clip(30)]))
    assert project.json("index", "gif/index.yml", "m=media")["indexed"] == 1
    queries = [Document(blob=encoded([image])) for image in (clip(0)[1], clip(30)[0], clip(0)[3])]
    kept, new, gone = (matches[0] for matches in search(project, queries))
    assert (kept.id, new.id) == ("m/0.gif", "m/0.gif")
    assert gone.score < 0.9 < min(kept.score, new.score)


def test_captions_are_found_by_keyword_and_other_text_is_refused(project, gifs):
    project.write("captions.csv", "path,caption\n4.gif,a cat is dancing\n5.gif,a dog runs\n")
    project.run("index", "gif/index.yml", "m=media", "--tags-from", "captions.csv")
    [matches] = search(project, ["dancing cats"], retrieval="keyword")
    assert [(match.id, match.tags["caption"]) for match in matches] == [
        ("m/4.gif", "a cat is dancing")
    ]
    with pytest.raises(DocumentError, match="reads only images") as refusal:
        search(project, ["dancing cats"])
    assert refusal.value.permanent


def test_the_copier_makes_the_index_keep_the_file(project, gifs):
    flow = project.folder / "gif/index.yml"
    copier = "uses_before: flowrt_executors.frame_segmenter:MediaCopier"
    flow.write_text(flow.read_text().replace("needs: gateway", f"needs: gateway\n    {copier}"))
    project.run("index", flow, "media/1.gif")
    stored = b"".join(path.read_bytes() for path in project.workspace.glob("doc_idx-0/shard.db*"))
    assert b"GIF89a" in stored


def test_flows_in_jinas_style_answer_alike_at_any_shard_count(project, gifs, monkeypatch):
    index = project.write("gif/jina-index.yml", JINA_INDEX)
    query = project.write("gif/jina-query.yml", JINA_QUERY)
    queries = [Document(blob=encoded(clip(number)[1:3])) for number in range(12)]
    answers = []
    for shards in ("1", "5"):
        monkeypatch.setenv("SHARDS", shards)
        monkeypatch.setenv("WORKERS", "2")
        project.run("index", index, "m=media", "-w", shards)
        found = search(project, queries, query, shards, top_k=6)
        answers.append([[(m.id, m.mime_type, round(m.score, 4)) for m in each] for each in found])
    assert answers[0] == answers[1]
    assert [each[0] for each in answers[1]] == [(f"m/{n}.gif", "image/gif", 1) for n in range(12)]
    assert {len(each) for each in answers[1]} == {6}
