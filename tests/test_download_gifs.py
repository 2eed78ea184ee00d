import csv
import subprocess
import sys
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from media import encoded, picture

from support import ROOT

GIF = encoded([picture(1), picture(2)])


class Site(BaseHTTPRequestHandler):
    def do_GET(self):
        server, name = self.server, self.path.split("/")[1]
        server.asked[name] += 1
        status, body, length = 200, GIF, len(GIF)
        if name == "together":
            server.together.wait(timeout=60)
        elif name == "gone":
            status = 404
        elif name == "busy" and server.asked[name] == 1:
            status = 429
        elif name == "moved":
            status = 302
        elif name == "page":
            body, length = b"<html></html>", 13
        elif name == "cut" and not server.is_mended:
            body = GIF[:100]
        self.send_response(status)
        self.send_header("Content-Length", str(length))
        self.send_header("Location", "/there/a.gif")
        self.send_header("Retry-After", "0")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def site():
    with ThreadingHTTPServer(("127.0.0.1", 0), Site) as server:
        server.asked, server.together, server.is_mended = Counter(), threading.Barrier(3), False
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def download(site, folder, rows):
    """Returns the run, and the caption of each file that arrived."""
    listing = folder / "list.tsv"
    lines = (f"http://127.0.0.1:{site.server_port}/{path}\t{text}\n" for path, text in rows)
    listing.write_text("".join(lines))
    command = [sys.executable, ROOT / "scripts/download_gifs.py", listing, folder / "out"]
    done = subprocess.run(command, capture_output=True, text=True)
    with (folder / "out/captions.csv").open(newline="") as table:
        captions = {folder / "out" / row["path"]: row["caption"] for row in csv.DictReader(table)}
    files = [path for path in folder.glob("out/*/*") if path.read_bytes() == GIF]
    assert len(files) == len(list(folder.glob("out/*/*")))
    return done, sorted(captions[path] for path in files)


def test_files_arrive_in_parallel_each_with_its_captions(site, tmp_path):
    rows = [(f"together/{n}/same.gif", f'a "cat", no. {n}') for n in range(3)]
    rows += [("busy/a.gif", "one"), ("busy/a.gif", "two"), ("moved/..%2F..%2Fa.gif", "déjà")]
    done, captions = download(site, tmp_path, rows)
    assert (done.returncode, done.stdout) == (0, "5 downloaded, 0 already there, 0 failed\n")
    assert captions == [*(text for _, text in rows[:3]), "déjà", "one\ntwo"]


def test_a_second_run_fetches_only_what_is_missing(site, tmp_path):
    rows = [(f"{name}/a.gif", name) for name in ("fine", "cut", "gone", "page")]
    done, captions = download(site, tmp_path, rows)
    assert (done.returncode, captions) == (3, ["fine"])
    assert "gone/a.gif: HTTP 404" in done.stderr
    assert "page/a.gif: it is no GIF" in done.stderr
    site.is_mended = True
    done, captions = download(site, tmp_path, rows[:2])
    assert (done.returncode, captions, site.asked["fine"]) == (0, ["cut", "fine"], 1)
