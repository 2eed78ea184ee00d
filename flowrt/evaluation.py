"""Ranking quality on a collection in the BEIR layout, with trec_eval's definitions."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import orjson

from flowrt.errors import UsageError
from flowrt.flow import Flow


@dataclass(frozen=True)
class Judged:
    """The text of each judged query, and the gain of each of its relevant documents."""

    texts: dict[str, str]
    gains: dict[str, dict[str, int]]

    @classmethod
    def read(cls, folder: Path) -> "Judged":
        gains: dict[str, dict[str, int]] = {}
        path, lines = _lines(folder, "qrels.tsv", "qrels/test.tsv", "qrels/dev.tsv")
        for position, (number, line) in enumerate(lines):
            cells = line.split("\t") if "\t" in line else line.split()
            try:
                if len(cells) < 3:
                    raise ValueError
                if (gain := int(cells[-1])) > 0:
                    gains.setdefault(cells[0].strip(), {})[cells[-2].strip()] = gain
            except ValueError:
                # The first line may be a header.
                if position:
                    message = "expected a query id, a document id and a whole number"
                    raise UsageError(f"{path}:{number}: {message}") from None
        texts = {}
        path, lines = _lines(folder, "queries.jsonl")
        for number, line in lines:
            try:
                query = orjson.loads(line)
                texts[str(query["_id"] if "_id" in query else query["id"])] = query["text"]
            except (ValueError, KeyError, TypeError):
                raise UsageError(f"{path}:{number}: expected JSON with `_id` and `text`") from None
        if missing := gains.keys() - texts.keys():
            raise UsageError(f"{path} lacks {len(missing)} judged queries, such as {min(missing)}")
        if not gains:
            raise UsageError(f"the judgements in {folder} name no relevant document")
        return cls({id: texts[id] for id in gains}, gains)


def _lines(folder: Path, *names: str) -> tuple[Path, list[tuple[int, str]]]:
    for path in (folder / name for name in names):
        if path.is_file():
            lines = path.read_text("utf-8-sig", errors="replace").split("\n")
            return path, [(n, line.strip()) for n, line in enumerate(lines, 1) if line.strip()]
    raise UsageError(f"{folder} has no {' or '.join(names)}")


def score(flow: Flow, judged: Judged, retrieval: str = "hybrid") -> dict[str, float]:
    rows = []
    for id, text in judged.texts.items():
        matches = flow.search([text], top_k=100, retrieval=retrieval)[0].matches
        rows.append(measures([match.id for match in matches], judged.gains[id]))
    means = {name: round(fmean(row[name] for row in rows), 4) for name in rows[0]}
    return means | {"queries": len(rows)}


def measures(ranking: list[str], gains: Mapping[str, int]) -> dict[str, float]:
    found = [gains.get(id, 0) for id in ranking]
    first = next((rank for rank, gain in enumerate(found[:10], 1) if gain), math.inf)
    return {
        "ndcg@10": _dcg(found[:10]) / _dcg(sorted(gains.values(), reverse=True)[:10]),
        "mrr@10": 1 / first,
        "recall@10": sum(map(bool, found[:10])) / len(gains),
        "recall@100": sum(map(bool, found[:100])) / len(gains),
    }


def _dcg(gains: Iterable[int]) -> float:
    return sum(gain / math.log2(rank + 1) for rank, gain in enumerate(gains, 1))
