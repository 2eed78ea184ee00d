import random

import psutil
import pytest

from flowrt.store.database import Database


@pytest.mark.parametrize("size", [0, 1, 9, 65, 1000, 9001])
def test_columns_come_back_as_rows_whether_or_not_they_are_constant(tmp_path, size):
    rng, kinds = random.Random(size), [["", "a\0é"], [b"", b"\0b"], [None, b"c"], [0, 7]]
    Database.create(tmp_path / "t.db", "CREATE TABLE t (n, a, b, c, d)")
    db = Database(tmp_path / "t.db", write=True)
    for numbers in (list(range(size)), [0] * size):
        columns = [numbers, *(rng.choices(rng.sample(k, rng.randint(1, 2)), k=size) for k in kinds)]
        with db.transaction() as connection:
            connection.execute("DELETE FROM t")
            db.insert("INSERT INTO t", columns, 8192)
        assert db.rows("SELECT * FROM t") == list(zip(*columns))
        assert len(db.rows_in("SELECT n FROM t WHERE n IN ({})", sorted(set(numbers)))) == size
    db.close()


def test_large_values_do_not_stay_bound_to_the_cached_statements(tmp_path):
    Database.create(tmp_path / "t.db", "CREATE TABLE t (n, media)")
    db, process = Database(tmp_path / "t.db", write=True), psutil.Process()
    sizes = []
    for rows in (*range(2, 9), 10, 12, 14, 16, 20, 24, 28, 32, 40, 48, 56, 64):
        media = [bytes([row]) * ((4 << 20) // rows) for row in range(rows)]
        with db.transaction():
            db.insert("INSERT INTO t", [range(rows), media], 64, may_be_large=True)
        assert db.rows("SELECT media FROM t ORDER BY rowid DESC LIMIT 1") == [(media[-1],)]
        sizes.append(process.memory_info().rss)
    assert sizes[-1] - sizes[0] < 30 << 20
    assert db.value("SELECT count(*) FROM t") == 399
    db.close()
