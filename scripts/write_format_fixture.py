"""Write a small workspace and its snapshot, which every later version must open.

Run it once for each new format, with a new folder under tests/snapshots/formats.
"""

import os
import shutil
import sys
from pathlib import Path

from flowrt import Document, Flow
from flowrt.snapshots.taking import take_snapshot
from flowrt.store.manifest import Manifest

INDEX_FLOW = """\
pods:
  - {name: chunk_idx, uses: ChunkIndexer, shards: "${SHARDS:-2}"}
  - {name: doc_idx, uses: DocumentIndexer, needs: gateway}
  - {name: join, needs: [chunk_idx, doc_idx]}
"""
TREES = {"oak": "Acorns fall in autumn.", "fir": "Needles stay green.", "elm": "Seeds have wings."}


def tree(id: str, text: str, height: int) -> Document:
    return Document(id=id, text=text, tags={"height": height, "raw": b"\0"}, embedding=[height, 9])


def main(folder: Path) -> None:
    folder.mkdir(parents=True)
    os.chdir(folder)
    workspace, flow_file = Path("workspace"), Path("index.yml")
    flow_file.write_text(INDEX_FLOW)
    with Flow.load(flow_file, workspace) as flow:
        flow.index([tree("oak", "A first draft.", 1), tree("ash", "Soon deleted.", 2)])
        flow.index(tree(id, text, 10 * n) for n, (id, text) in enumerate(TREES.items(), 1))
        flow.delete(["ash"])
        flow.index([Document(id="flat", text="A dead letter.", embedding=[0, 0])])
    manifest = Manifest.read(workspace)
    manifest.flow = str(flow_file)
    manifest.write(workspace)
    take_snapshot(workspace, "snapshot")
    (workspace / "writer.lock").unlink()
    # One file, so that no tool opens the databases in place.
    shutil.make_archive("workspace", "gztar", base_dir=workspace, owner="root", group="root")
    shutil.rmtree(workspace)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
