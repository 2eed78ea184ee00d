import random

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
