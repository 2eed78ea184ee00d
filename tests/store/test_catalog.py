import random

from flowrt import Document, Flow
from flowrt.store.catalog import Catalog


def test_counts_hold_with_saved_unsaved_dead_and_damaged_rows(project):
    chance, sentences = random.Random(5), {}

    def check():
        with Catalog(project.workspace) as catalog:
            status = catalog.status()
        assert (status["documents"], status["chunks"]) == (len(sentences), sum(sentences.values()))
        for shards in status["stores"].values():
            assert sum(shard["documents"] for shard in shards) == len(sentences)

    with Flow.load(project.index_flow, project.workspace) as flow:
        for round in range(6):
            if round == 3:
                # From here on, no run saves a segment or purges.
                flow.finish = lambda: None
            written = {str(id): chance.randint(1, 4) for id in chance.sample(range(60), 25)}
            flow.index(Document(id=id, text=f"Round {round}. " * n) for id, n in written.items())
            sentences |= written
            flow.delete(gone := chance.sample(sorted(sentences), 5))
            sentences = {id: n for id, n in sentences.items() if id not in gone}
            check()
    for path in sorted(project.workspace.glob("*/*.segment")):
        path.write_bytes(b"damaged")
        check()
