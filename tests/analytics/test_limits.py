"""Memory, time and cancellation, on each engine."""

import contextlib
import threading

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from flowrt.analytics.engines import MEMORY_SLACK, QueryError, TimeLimitError
from flowrt.analytics.session import Session
from flowrt.errors import RunError
from flowrt.spec.schema import SqlOptions
from support import wait_until

MEMORY = 128 << 20
WIDTH = 200
ROWS = 5 * MEMORY // WIDTH + 1
ENDLESS = "SELECT max(a.n * b.n) FROM range(10000000) a(n), range(10000000) b(n)"


def engine_processes():
    found = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            found += [child] * ("flowrt.analytics.engine_process" in child.cmdline())
    return found


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Distinct strings, five times the memory limit in all."""
    path, numbers = tmp_path_factory.mktemp("large") / "large.parquet", np.arange(ROWS)
    np.random.default_rng(0).shuffle(numbers)
    with pq.ParquetWriter(path, pa.schema({"key": pa.string()}), use_dictionary=False) as writer:
        for part in np.array_split(numbers, 100):
            keys = pc.utf8_lpad(pa.array(part).cast(pa.string()), 10, "0")
            writer.write_table(pa.table({"key": pc.utf8_rpad(keys, WIDTH, "x")}))
    return path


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
    ["SELECT key FROM large ORDER BY key", "SELECT key, count(*) AS n FROM large GROUP BY key"],
    ids=["sort", "group"],
)
def test_five_times_the_memory_spills(tmp_path, engine, large, query):
    with (
        session_of(tmp_path, engine=engine, memory=MEMORY) as session,
        session.query(query, {"large": large}).reading() as reader,
    ):
        [process], found, peak = engine_processes(), [], 0
        for batch in reader:
            prefixes = pc.utf8_slice_codeunits(batch["key"], 0, 10)
            found.append(prefixes.cast(pa.int64()).to_numpy())
            with open(f"/proc/{process.pid}/status") as status:
                peak = next(int(line.split()[1]) << 10 for line in status if "VmHWM" in line)
    numbers = np.concatenate(found)
    assert np.array_equal(numbers if "ORDER" in query else np.sort(numbers), np.arange(ROWS))
    print(f"peak: {peak >> 20} MiB")
    assert peak < MEMORY + MEMORY_SLACK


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
