"""Memory, time and cancellation, on each engine."""

import contextlib
import shutil
import subprocess
import threading
from collections import Counter

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from flowrt import Document, Flow
from flowrt.analytics.engines import QueryError, TimeLimitError
from flowrt.analytics.session import Session
from flowrt.errors import RunError
from flowrt.spec.schema import SqlOptions
from support import FLOWRT, Project, wait_until

MEMORY = 128 << 20
WIDTH = 2000
SHARDS = 2
ROWS = 5 * MEMORY // WIDTH + 1
# As docs/sql.md states it, for the command and all its processes.
CONSTANT = 512 << 20
FLOW = f"pods: [{{name: records, uses: DocumentIndexer, shards: {SHARDS}}}]"
ENDLESS = "SELECT max(a.n * b.n) FROM range(10000000) a(n), range(10000000) b(n)"


def engine_processes():
    found = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            found += [child] * ("flowrt.analytics.engine_process" in child.cmdline())
    return found


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Shards whose tag is distinct everywhere, and five times the memory limit in all."""
    project = Project(tmp_path_factory.mktemp("large"))
    project.write("index.yml", FLOW)
    project.write("query.yml", "with: {read_only: true}\n" + FLOW)
    numbers = np.random.default_rng(0).permutation(ROWS).tolist()
    docs = (Document(id=str(n), tags={"key": f"{n:010}".ljust(WIDTH, "x")}) for n in numbers)
    with Flow.load(project.index_flow, project.workspace) as flow:
        assert flow.index(docs, request_size=2000).indexed == ROWS
    yield project
    shutil.rmtree(project.workspace)


@contextlib.contextmanager
def peaks():
    """By command line, the most private memory of each new process. Mapped files are cache."""
    found, done = Counter(), threading.Event()
    # Servers that other tests share.
    older = set(psutil.Process().children(recursive=True))

    def watch():
        while not done.wait(0.02):
            for process in set(psutil.Process().children(recursive=True)) - older:
                with contextlib.suppress(psutil.Error):
                    memory, key = process.memory_info(), (process.pid, *process.cmdline())
                    found[key] = max(found[key], memory.rss - memory.shared)

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield found
    finally:
        done.set()
        watcher.join()


@contextlib.contextmanager
def session_of(tmp_path, **options):
    with Session(SqlOptions(**options), tmp_path) as session:
        yield session
    assert not engine_processes()


def result(session, query):
    with session.query(query).reading() as reader:
        return reader.read_all().to_pylist()


@pytest.mark.parametrize(
    "query",
    [
        "SELECT key FROM documents ORDER BY key",
        "SELECT key, count(*) AS n FROM documents GROUP BY key",
    ],
    ids=["sort", "group"],
)
def test_five_times_the_memory_spills(engine, large, query):
    command = [*FLOWRT, "sql", query, "--engine", engine, f"--memory={MEMORY}", "--format=arrow"]
    with (
        peaks() as found,
        subprocess.Popen(command, cwd=large.folder, stdout=subprocess.PIPE) as run,
    ):
        batches = pa.ipc.open_stream(run.stdout)
        prefixes = (pc.utf8_slice_codeunits(batch["key"], 0, 10) for batch in batches)
        numbers = np.concatenate([each.cast(pa.int64()).to_numpy() for each in prefixes])
    assert np.array_equal(numbers if "ORDER" in query else np.sort(numbers), np.arange(ROWS))
    print(f"peaks in MiB: {[peak >> 20 for peak in found.values()]}")
    assert len(found) > SHARDS + 2 and sum(found.values()) < MEMORY + CONSTANT


def test_a_query_that_cannot_spill_is_stopped(tmp_path, engine):
    with session_of(tmp_path, engine=engine, memory=MEMORY) as session:
        with pytest.raises(QueryError, match="more than its 128 MiB"):
            result(session, "SELECT md5(repeat('x', 1500000000))")
        assert result(session, "SELECT 1 AS n") == [{"n": 1}]


def test_the_time_limit_ends_the_engine(tmp_path, engine):
    with session_of(tmp_path, engine=engine, timeout=0.5) as session:
        with pytest.raises(TimeLimitError, match=r"more than 0\.5 s"):
            result(session, ENDLESS)
        assert not engine_processes()


def test_cancelling_or_leaving_ends_the_engine(tmp_path, engine):
    with session_of(tmp_path, engine=engine) as session:
        run = session.query(ENDLESS)
        threading.Thread(target=lambda: wait_until(engine_processes) and run.cancel()).start()
        with pytest.raises(RunError, match="cancelled"), run.reading() as reader:
            reader.read_all()
        with session.query("SELECT * FROM range(1000000000000)").reading() as reader:
            assert len(reader.read_next_batch())
        assert not engine_processes()


def test_deep_nesting_harms_no_later_query(tmp_path, engine):
    with session_of(tmp_path, engine=engine) as session:
        with pytest.raises(QueryError):
            result(session, f"SELECT {'abs(' * 15_000}1{')' * 15_000}")
        with pytest.raises(QueryError, match="at most 100000 characters"):
            result(session, "SELECT 1" + " " * 100_000)
        assert result(session, "SELECT 1 AS n") == [{"n": 1}]
