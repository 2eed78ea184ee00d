"""Indexing inputs of many shapes through a flow that only stores documents, and then again."""

import argparse
import csv
import itertools
import json
import shutil
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
from harness import FLOWRT, measure, print_machine, print_table, reuters

Rows = list[dict[str, Any]]


def records(articles: Rows, count: int, columns: int) -> Rows:
    def tags(number: int, article: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        for column in range(columns):
            mixed = number * 7919 + column
            kinds = mixed % 5000, mixed % 99991 / 100, article["date"][:10], f"kind {mixed % 20}"
            yield f"c{column}", kinds[column % 4]

    return [
        {"id": f"r{number}", "text": article["title"], **dict(tags(number, article))}
        for number, article in zip(range(count), itertools.cycle(articles))
    ]


def save_records(path: Path, articles: Rows, count: int, columns: int = 5) -> None:
    rows = records(articles, count, columns)
    table = [list(rows[0]), *(list(row.values()) for row in rows)]
    if path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows(table)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    elif path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    else:
        book = openpyxl.Workbook(write_only=True)
        sheet = book.create_sheet()
        for cells in table:
            sheet.append(cells)
        book.save(path)


def save_files(folder: Path, articles: Rows, count: int) -> None:
    for number, article in zip(range(count), itertools.cycle(articles)):
        path = folder / str(number // 1000) / f"{number}.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(article["title"])


def save_long_text(path: Path, articles: Rows, count: int) -> None:
    path.write_text(("\n\n".join(each["text"] for each in articles) * 4)[:50_000_000])


def cases(most: int) -> Iterator[tuple[str, int, Callable[[Path, Rows, int], None]]]:
    for type in ("csv", "jsonl", "parquet", "xlsx"):
        for count in (100, 10_000, most)[: 2 if type == "xlsx" else 3]:
            yield f"rows.{type}", count, save_records
    yield "500-columns.csv", 2000, partial(save_records, columns=500)
    yield "50-megabytes.txt", 1, save_long_text
    yield "tiny-files", most // 3, save_files


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--records", type=int, default=300_000, help="and a third as many files")
    parser.add_argument("--only", default="", help="inputs whose names hold this")
    options = parser.parse_args()
    articles, results = reuters(options.data), []
    print_machine()
    with tempfile.TemporaryDirectory() as name:
        flow, workspace = Path(name, "flow.yml"), Path(name, "workspace")
        flow.write_text("pods: [{name: doc_idx, uses: DocumentIndexer}]")
        for source, count, save in cases(options.records):
            if options.only not in source:
                continue
            save(Path(name, source), articles, count)
            command = [*FLOWRT, "index", flow, Path(name, source), "-w", workspace, "--json"]
            first, again = measure(command), measure(command)
            assert json.loads(first.output)["indexed"] == count
            assert json.loads(again.output)["unchanged"] == count
            results.append([source, f"{count:,}", f"{first.seconds:.2f}", f"{again.seconds:.2f}"])
            shutil.rmtree(workspace)
    print_table(["input", "documents", "first run, s", "no change, s"], results)


if __name__ == "__main__":
    main()
