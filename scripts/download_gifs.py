#!/usr/bin/env python
"""Download a list of GIFs, such as TGIF's: one URL, a tab and a caption on each line.

The files go to FOLDER, and their captions to FOLDER/captions.csv, a table for `tags_from`.
Run it again to resume: files that are already there are not fetched twice.
"""

import argparse
import asyncio
import csv
import hashlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import httpx
from tqdm import tqdm

ATTEMPTS = 3
SECONDS_PER_FILE = 300
SIGNATURES = (b"GIF87a", b"GIF89a")


class Refused(Exception):
    """Asking again would get the same answer."""


def read_list(path: Path) -> dict[str, str]:
    """Each URL with its caption. TGIF repeats a URL for each further caption."""
    captions: dict[str, list[str]] = {}
    with path.open(encoding="utf-8-sig") as lines:
        for line in filter(str.strip, lines):
            url, _, caption = line.partition("\t")
            captions.setdefault(url.strip(), []).append(caption.strip())
    return {url: "\n".join(dict.fromkeys(filter(None, each))) for url, each in captions.items()}


def relative_path(url: str) -> str:
    """Unique to the URL, and inside the folder whatever the URL says."""
    digest = hashlib.sha256(url.encode()).hexdigest()
    stem = re.sub(r"[^\w-]", "_", PurePosixPath(url.partition("?")[0]).stem, flags=re.ASCII)
    return f"{digest[:2]}/{stem[:80]}-{digest[2:14]}.gif"


async def fetch(client: httpx.AsyncClient, url: str, target: Path, limit: float) -> None:
    # Hidden until it is whole, so that neither a second run nor `flowrt index` takes a part.
    draft = target.with_name(f".{target.name}")
    try:
        async with asyncio.timeout(SECONDS_PER_FILE), client.stream("GET", url) as reply:
            if reply.is_client_error and reply.status_code not in (408, 429):
                raise Refused(f"HTTP {reply.status_code}")
            reply.raise_for_status()
            target.parent.mkdir(exist_ok=True)
            with draft.open("w+b") as file:
                async for part in reply.aiter_bytes():
                    file.write(part)
                    if file.tell() > limit:
                        raise Refused("it is larger than --max-megabytes")
                file.seek(0)
                if file.read(6) not in SIGNATURES:
                    raise Refused("it is no GIF")
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


async def download(client: httpx.AsyncClient, url: str, target: Path, limit: float) -> str | None:
    """Why it failed, if it did."""
    for attempt in range(1, ATTEMPTS + 1):
        try:
            await fetch(client, url, target, limit)
            return None
        except (Refused, httpx.InvalidURL, httpx.UnsupportedProtocol, ValueError) as error:
            return str(error)
        except (httpx.HTTPError, TimeoutError) as error:
            reason, wait = (str(error) or type(error).__name__).splitlines()[0], 0.25 * 2**attempt
            if isinstance(error, httpx.HTTPStatusError):
                asked = error.response.headers.get("retry-after", "")
                wait = min(int(asked), 60) if asked.isdecimal() else wait
        if attempt < ATTEMPTS:
            await asyncio.sleep(wait)
    return reason


async def download_all(urls: list[str], options: argparse.Namespace) -> int:
    """Returns how many failed."""

    async def work(queue: Iterator[str]) -> int:
        failures = 0
        for url in queue:
            target = options.folder / relative_path(url)
            if reason := await download(client, url, target, options.max_megabytes * 1e6):
                failures += 1
                bar.write(f"{url}: {reason}", file=sys.stderr)
            bar.update()
        return failures

    limits = httpx.Limits(max_connections=options.jobs, max_keepalive_connections=options.jobs)
    async with httpx.AsyncClient(follow_redirects=True, timeout=30, limits=limits) as client:
        with tqdm(total=len(urls), unit="GIF", disable=None) as bar:
            queue = iter(urls)
            return sum(await asyncio.gather(*(work(queue) for _ in range(options.jobs))))


def write_captions(folder: Path, captions: dict[str, str]) -> None:
    """Rows of an earlier list stay."""
    table, draft = folder / "captions.csv", folder / ".captions.csv"
    rows = {}
    if table.exists():
        with table.open(encoding="utf-8", newline="") as file:
            rows = {row["path"]: row for row in csv.DictReader(file)}
    for url, caption in captions.items():
        path = relative_path(url)
        rows[path] = {"path": path, "caption": caption, "url": url}
    with draft.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, ["path", "caption", "url"], extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows.values())
    draft.replace(table)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be 1 or more")
    return int(text)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("list", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--jobs", type=positive, default=16, help="downloads at a time (16)")
    parser.add_argument("--limit", type=positive, help="take only the first N URLs")
    parser.add_argument("--max-megabytes", type=positive, default=100, help="per file (100)")
    options = parser.parse_args()
    try:
        captions = dict(list(read_list(options.list).items())[: options.limit])
        options.folder.mkdir(parents=True, exist_ok=True)
        # First, so that a download that is cut short can be indexed as far as it came.
        write_captions(options.folder, captions)
        missing = [url for url in captions if not (options.folder / relative_path(url)).exists()]
        failed = asyncio.run(download_all(missing, options))
    except (OSError, UnicodeError) as error:
        parser.exit(1, f"{error}\n")
    except KeyboardInterrupt:
        return 130
    present = len(captions) - len(missing)
    print(f"{len(missing) - failed} downloaded, {present} already there, {failed} failed")
    return 3 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
