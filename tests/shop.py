"""A real GraphQL server, whose SQLite tables have foreign keys."""

import json
import socket
import sqlite3
import threading
from collections import Counter
from types import SimpleNamespace

import pytest
import strawberry
import uvicorn
from strawberry.asgi import GraphQL

MUTATIONS = {
    "users": "mutation($id: ID!, $name: String!, $admin: Boolean) "
    "{ addUser(id: $id, name: $name, admin: $admin) }",
    "products": "mutation($product: Product!) { addProduct(product: $product) }",
    "orders": "mutation($id: ID!, $user: ID!, $product: ID!, $count: Int! = 1) "
    "{ addOrder(id: $id, user: $user, product: $product, count: $count) }",
}
MAPPINGS = {
    "products": {"product": {"id": "id", "price": "cost", "sizes": "sizes"}},
    "orders": {"user": "buyer"},
}


@strawberry.input
class Product:
    id: strawberry.ID
    price: float
    sizes: list[int] | None = None


@pytest.fixture
def shop():
    db, calls = sqlite3.connect(":memory:", check_same_thread=False), Counter()
    db.executescript("""PRAGMA foreign_keys=1;
        CREATE TABLE users (id PRIMARY KEY, name, admin);
        CREATE TABLE products (id PRIMARY KEY, price, sizes);
        CREATE TABLE orders (id PRIMARY KEY, user REFERENCES users, product REFERENCES products, n);
    """)

    # The rows that it refuses for now.
    closed = set()

    def insert(table, *values):
        if (table, values[0]) in closed:
            raise ValueError("not now")
        calls[values[0]] += 1
        return db.execute(
            f"INSERT INTO {table} VALUES ({','.join('?' * len(values))})", values
        ).rowcount

    ID = strawberry.ID

    @strawberry.type
    class Mutation:
        @strawberry.mutation
        def add_user(self, id: ID, name: str, admin: bool | None = None) -> int:
            return insert("users", id, name, admin)

        @strawberry.mutation
        def add_product(self, product: Product) -> int:
            return insert("products", product.id, product.price, json.dumps(product.sizes))

        @strawberry.mutation
        def add_order(self, id: ID, user: ID, product: ID, count: int) -> int:
            return insert("orders", id, user, product, count)

        @strawberry.mutation
        def remove_user(self, id: ID) -> int:
            return db.execute("DELETE FROM users WHERE id = ?", [id]).rowcount

        @strawberry.mutation
        def remove_order(self, id: ID) -> int:
            return db.execute("DELETE FROM orders WHERE id = ?", [id]).rowcount

    @strawberry.type
    class Query:
        ready: bool = True

    app = GraphQL(strawberry.Schema(Query, Mutation))
    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_config=None, loop="asyncio"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        yield SimpleNamespace(
            url=url,
            calls=calls,
            closed=closed,
            rows=lambda t: db.execute(f"SELECT * FROM {t} ORDER BY id").fetchall(),
        )
        server.should_exit = True
        thread.join()
    db.close()
