"""The `_bulk` parser on random and damaged bodies, against a plain reading of the grammar."""

import json
import random
from collections import Counter

import orjson
import pytest

from flowrt.runtime.writes import Result
from flowrt.server import bulk_items
from flowrt.server.bulk_actions import parse
from flowrt.server.wire import Refusal

IDS = ["a", 'q"\\,\n  "', "é\0😀", "x" * 512, "é" * 256, 7, -1]
ODD = [None, True, 1.5, "", "x" * 513, [], {}, {"a": []}]
SCRAPS = [b"\n", b"\r\n", b"{", b"}", b'"', b",", b"\xff", b"\\ud800", b"[" * 2000, b" ", b"1"]


def random_lines(rng):
    def usually(value):
        return value if rng.random() < 0.97 else rng.choice(ODD)

    verb = rng.choice(["index", "create", "update", "delete"])
    meta = {"_id": usually(rng.choice(IDS)), "_index": usually("t"), "routing": "r"}
    meta = {name: value for name, value in meta.items() if name == "_id" or rng.random() < 0.5}
    meta |= rng.choices([{}, {"version": 1}, {"other": 1}], [60, 3, 1])[0]
    source = usually({"text": rng.choice(IDS), "n": rng.choice(ODD)})
    if verb == "update":
        source = usually({"doc": source, "doc_as_upsert": usually(True)})
    return [{verb: usually(meta)}, source][: 1 if verb == "delete" else 2]


def random_body(rng):
    values = [value for _ in range(rng.randint(1, 5)) for value in random_lines(rng)]
    body = "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in values).encode()
    for _ in range(rng.choice([0, 0, 1, 2])):
        at = rng.randrange(len(body) + 1)
        body = body[:at] + rng.choice([b"", *SCRAPS]) + body[at + rng.randrange(3) :]
    return body


def read(body):
    """Each action's verb, metadata and object, or None where its line holds none."""
    lines = iter(body.split(b"\n")[:-1])
    for line in filter(bytes.strip, lines):
        [(verb, meta)] = json.loads(line).items()
        try:
            source = {} if verb == "delete" else orjson.loads(next(lines))
        except ValueError:
            source = None
        yield verb, meta, source if isinstance(source, dict) else None


def test_a_body_is_refused_with_a_reason_or_read_as_it_was_written():
    rng, seen = random.Random(1), Counter()
    for _ in range(4000):
        body = random_body(rng)
        try:
            actions = parse(body, "default")
        except Refusal as refusal:
            assert refusal.status == 400 and refusal.message.startswith(("line ", "the body"))
            seen["refused"] += 1
            continue
        results = [Result("indexed")] * (len(actions.ids) - len(actions.problems))
        reply = json.loads(orjson.dumps(bulk_items.reply(actions, results)))
        rows = zip(read(body), reply["items"], actions.contents, strict=True)
        for (verb, meta, source), item, content in rows:
            item, fails = item[verb], source is None or "version" in meta
            assert item["_index"] == meta.get("_index", "default")
            assert meta.get("_id") is None or item["_id"] == str(meta["_id"])
            assert 0 < len(item["_id"].encode()) <= 512
            assert item["status"] == (400 if fails else 201) and (fails or content == source)
            seen["failed" if fails else verb] += 1
        assert reply["errors"] == bool(actions.problems)
    assert len(seen) == 6 and min(seen.values()) > 200


@pytest.mark.parametrize("id", ["1.10", "1e3", "123456789012345678901234567890"])
def test_a_number_is_the_id_that_it_spells(id):
    assert parse(b'{"delete":{"_id":%s}}\n' % id.encode(), "t").ids == [id]


def test_ids_that_are_made_up_differ_within_a_body_and_between_bodies():
    body = b'{"index":{}}\n{}\n{"create":{"_id":null}}\n{}\n' * 100
    assert len({*parse(body, "t").ids, *parse(body, "t").ids}) == 400
