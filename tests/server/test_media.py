import json

import pytest
from media import picture, write_video

from flowrt import Document, Flow

ADMIN, TEAM = "admin-token-0123456789", "team-token-0123456789"


@pytest.fixture(scope="module")
def server(start_shared, new_project, gifs, data_uri):
    project = new_project(pictures=True)
    files = {name: project.folder / f"{name} ü%41.gif" for name in ("blue", "navy")}
    for name, path in files.items():
        path.write_bytes(gifs[name])
    with Flow.load(project.index_flow, project.workspace) as flow:
        flow.index(Document(id=n, uri=p.as_uri(), mime_type="image/gif") for n, p in files.items())
    files["navy"].unlink()
    tokens = [{"token": ADMIN, "access": "write"}, {"token": TEAM, "filter": {"team": "a"}}]
    project.write("tokens.yml", json.dumps(tokens))
    server = start_shared(project, "serve", "index.yml", "--tokens", "tokens.yml")
    server.http = server.client(ADMIN)
    server.index(
        {"id": "a/red?&#", "uri": data_uri(gifs["red"]), "tags": {"team": "a"}},
        {"id": "green", "uri": data_uri(gifs["green"]), "tags": {"team": "b"}},
    )
    return server


@pytest.mark.parametrize(("colour", "id"), [("red", "a/red?&#"), ("blue", "blue")])
def test_a_match_links_to_its_blob_or_file(server, gifs, data_uri, colour, id):
    [answer] = server.post("search", data=[data_uri(gifs[colour])], top_k=1)["search"]["docs"]
    [match] = answer["matches"]
    assert (answer["mimeType"], match["mimeType"], match["id"]) == ("image/gif", "image/gif", id)
    assert match["chunks"][0]["tags"] == {"frame": 3, "time": 0.25}
    assert "base64" not in json.dumps(answer) and match["uri"].startswith(server.url)
    # As an <img> on an allowed site loads it.
    anyone, link = server.client(), match["uri"]
    whole = anyone.get(link, headers={"Sec-Fetch-Site": "cross-site"})
    assert (whole.content, whole.headers["content-type"]) == (gifs[colour], "image/gif")
    part = anyone.get(link, headers={"Range": "bytes=3-9", "If-Range": whole.headers["etag"]})
    assert (part.status_code, part.content) == (206, gifs[colour][3:10])
    for range, status in (("bytes=99999-", 416), ("nonsense", 400)):
        reply = anyone.get(link, headers={"Range": range})
        assert (reply.status_code, reply.json()["error"]["field"]) == (status, "Range")
    assert server.matches(data_uri(gifs[colour]), top_k=1, fields=["uri"])[0]["uri"] == link


def test_media_is_bound_by_the_token_and_so_is_its_link(server, gifs, data_uri):
    team, anyone = server.client(TEAM), server.client()
    assert team.get("/api/media?id=green").status_code == 404
    assert server.http.get("/api/media?id=green").status_code == 200
    moving = {"id": "moving", "uri": data_uri(gifs["crimson"]), "collection": "moves"}
    server.index(moving | {"tags": {"team": "a"}})
    [match] = server.matches(moving["uri"], client=team, collection="moves")
    assert anyone.get(match["uri"]).status_code == 200
    for forged in (match["uri"] + "&collection=default&id=green", match["uri"][:-1] + "é"):
        assert anyone.get(forged).status_code == 403
    server.index(moving | {"tags": {"team": "b"}})
    assert anyone.get(match["uri"]).status_code == 404


@pytest.mark.parametrize("kind", ["image/svg+xml", "image/html"])
def test_a_type_that_could_run_is_only_a_download(server, data_uri, kind):
    server.index({"id": "svg", "uri": data_uri(b"<svg onload='x()'/>", kind)}, collection="odd")
    headers = server.http.get("/api/media?id=svg&collection=odd").headers
    assert headers["content-type"] == "application/octet-stream"
    assert headers["content-disposition"] == "attachment"
    assert headers["x-content-type-options"] == "nosniff"


def test_no_request_or_record_makes_the_server_read_a_file(start, new_project, gifs):
    project = new_project(pictures=True)
    private = project.folder / "private.gif"
    private.write_bytes(gifs["red"])
    record = {"id": "record", "text": "x", "uri": private.as_uri(), "mime_type": "image/gif"}
    project.run("index", "index.yml", project.records("records.jsonl", [record]))
    server = start(project, "serve", "index.yml")
    server.index({"id": "url", "uri": private.as_uri()}, {"id": "path", "uri": str(private)})
    for id in ("record", "url", "path", str(private), private.as_uri()):
        assert server.http.get("/api/media", params={"id": id}).status_code == 404
    assert server.ids({"embedding": [1, 0, 0]}) == []


def test_only_a_real_image_or_video_is_sent_whatever_a_document_claims(start, new_project, gifs):
    project = new_project(pictures=True)
    secret, link = project.write("secret", "a password"), project.folder / "link.gif"
    link.symlink_to(secret)
    (image := project.folder / "image").write_bytes(gifs["red"])
    write_video(video := project.folder / "video.mp4", [picture(1), picture(2)])
    files = [secret, link, image, video.rename(project.folder / "video")]
    with Flow.load(project.index_flow, project.workspace) as flow:
        flow.index(Document(id=p.name, uri=p.as_uri(), mime_type="image/gif") for p in files)
    http = start(project, "search").http
    statuses = [http.get("/api/media", params={"id": path.name}).status_code for path in files]
    assert statuses == [404, 404, 200, 200]


def test_a_missing_file_and_a_broken_query_are_named(server, data_uri):
    assert "removed" in server.http.get("/api/media?id=navy").json()["error"]["message"]
    reply = server.post("search", 409, data=[data_uri(b"GIF89a")])
    assert "not an image" in reply["error"]["message"]
