import json
import os
import random
import shutil
import signal
import time

import pytest

from flowrt import RunError, UsageError
from flowrt.sources.local_files import Folder
from flowrt.sources.watching import rounds
from flowrt.store.catalog import Catalog
from support import wait_until


@pytest.fixture
def notes(synced):
    for name, text in (("a", "Ash. Alder."), ("b", "Beech. Birch."), ("sub/c", "Cedar.")):
        synced.project.write(f"notes/{name}.md", text)
    # A file is stamped only once it is older than the file system's clock is coarse.
    time.sleep(0.05)
    assert synced.sync("notes").indexed == 3
    synced.encoded()
    return synced.project.folder / "notes"


def test_a_rerun_with_no_change_starts_no_worker(synced, notes):
    synced.project.records("a.jsonl", [{"id": n, "text": "Elm."} for n in (1, 2, 2)])
    time.sleep(0.05)
    synced.sync("a.jsonl")
    with synced.open() as flow:
        report = flow.sync([str(notes), str(notes.with_name("a.jsonl"))])
        assert (report.unchanged, report.received, flow.gateway.core.workers) == (6, 6, {})


def test_only_new_chunks_are_encoded(synced, notes):
    (notes / "a.md").write_text("Ash. Aspen.")
    (notes / "b.md").write_text("---\nyear: 2020\n---\nBeech. Birch.")
    (notes / "sub").rename(notes / "moved")
    report = synced.sync("notes")
    assert (report.indexed, report.deleted, synced.encoded()) == (3, 1, ["Aspen."])
    assert sorted(synced.documents()) == ["notes/a.md", "notes/b.md", "notes/moved/c.md"]
    assert synced.documents()["notes/b.md"].tags["year"] == 2020
    assert synced.sync("notes", redo=True).indexed == 3 and len(synced.encoded()) == 5


def test_an_edit_that_keeps_size_and_time_is_seen(synced, notes):
    before = (notes / "a.md").stat()
    (notes / "a.md").write_text("Oak. Alder.")
    os.utime(notes / "a.md", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert synced.sync("notes").indexed == 1


def test_a_changed_executor_is_redone_unless_its_version_stays(synced, notes):
    def sync(comment, version):
        code = f"from flowrt import Executor\nclass Paid(Executor): pass  # {comment}"
        synced.project.write("paid.py", code)
        pod = f"pods:\n  - {{uses: 'paid.py:Paid', version: {version}}}\n"
        synced.project.write("index.yml", synced.flow_text.replace("pods:\n", pod))
        return synced.sync("notes").indexed

    steps = [("a", "null"), ("b", "null"), ("b", 1), ("c", 1), ("c", 2)]
    assert [sync(*step) for step in steps] == [3, 3, 3, 0, 3]
    assert synced.encoded() == []


def test_changed_settings_read_a_record_file_again(synced):
    synced.project.write("a.csv", "id,text,other\n1,Ash.,Elm.\n")
    time.sleep(0.05)
    synced.sync("a.csv")
    synced.sync("a.csv", text_fields=["other"])
    assert synced.documents()["1"].text == "Elm."


def test_a_deleted_record_comes_back_although_its_file_is_unchanged(synced):
    synced.project.write("a.csv", "id,text\n1,Ash.\n2,Elm.\n")
    time.sleep(0.05)
    with synced.open() as flow:
        flow.sync([str(synced.project.folder / "a.csv")])
        flow.delete(["1"])
    assert synced.sync("a.csv").indexed == 1


def test_a_source_that_is_gone_deletes_nothing(synced, notes):
    notes.rename(notes.with_name("away"))
    with pytest.raises(UsageError, match="does not exist"):
        synced.sync("notes")
    notes.mkdir()
    assert (
        "--allow-mass-delete" in synced.project.run("index", "index.yml", "notes", status=1).stderr
    )
    assert len(synced.documents()) == 3
    assert synced.project.json("index", "index.yml", "notes", "--allow-mass-delete")["deleted"] == 3


def test_other_files_in_place_of_all_need_the_flag_but_a_move_does_not(synced, notes):
    shutil.move(notes, notes.with_name("old"))
    notes.mkdir()
    shutil.move(notes.with_name("old"), notes)
    assert synced.sync("notes").deleted == 3
    shutil.rmtree(notes / "old")
    for name in "wxyz":
        (notes / f"{name}.md").write_text("Other.")
    with pytest.raises(RunError, match="3 of the 3"):
        synced.sync("notes")


def test_an_unreadable_folder_or_a_limit_deletes_nothing(synced, notes, monkeypatch):
    (notes / "a.md").unlink()
    assert synced.sync("notes", limit=50).deleted == 0
    scandir = os.scandir

    def refusing(path):
        # Permissions do not stop root, as whom tests may run.
        if str(path).endswith("/sub"):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", refusing)
        report = synced.sync("notes")
    assert (report.deleted, report.failed) == (1, 1) and "notes/sub/c.md" in synced.documents()
    assert synced.sync("notes").unchanged == 2 and synced.failed() == 0


def test_deletions_are_scoped_to_their_input(synced, notes):
    synced.project.write("other/d.md", "Date.")
    synced.sync("other", "notes/a.md")
    (notes / "a.md").unlink()
    assert synced.sync("notes").deleted == 1
    assert sorted(synced.documents()) == ["notes/b.md", "notes/sub/c.md", "other/d.md"]


def test_a_named_folder_can_move(synced, notes):
    with synced.open(notes.with_name("second")) as flow:
        flow.sync([f"n={notes}"])
        synced.encoded()
        flow.sync([f"n={notes.rename(notes.with_name('new'))}"])
    docs = synced.documents(notes.with_name("second"))
    assert len(docs) == 3 and "/new/" in docs["n/a.md"].uri and synced.encoded() == []


def test_a_record_file_deletes_only_with_prune_and_only_if_it_is_whole(synced):
    rows = [json.dumps({"id": n, "text": "Elm."}) for n in range(4)]
    synced.project.write("a.jsonl", "\n".join(rows))
    synced.sync("a.jsonl")
    synced.project.write("a.jsonl", "\n".join([*rows[:3], "{broken"]))
    done = synced.project.run("index", "index.yml", "a.jsonl", "--prune", status=3)
    assert "a.jsonl:4" in done.stderr and len(synced.documents()) == 4
    synced.project.write("a.jsonl", "\n".join(rows[:3]))
    time.sleep(0.05)
    assert synced.sync("a.jsonl").deleted == 0 and synced.failed() == 0
    assert synced.sync("a.jsonl", prune=True).deleted == 1


def test_one_id_in_two_inputs_is_reported_and_later_an_update(synced):
    synced.project.write("a.csv", "id,text\n1,Ash.\n")
    synced.project.write("b.csv", "id,text\n1,Beech.\n")
    for _ in range(2):
        [failure] = synced.sync("a.csv", "b.csv").failures
        assert failure.origin.endswith("b.csv:2") and "a.csv" in failure.error
        assert synced.documents()["1"].text == "Ash."
    assert synced.sync("b.csv").indexed == 1
    assert synced.documents()["1"].text == "Beech." and synced.failed() == 0


def test_a_damaged_file_is_known_until_its_content_changes(synced, notes):
    (notes / "a.md").write_bytes(b"PK\3\4\0\0")
    assert synced.sync("notes").failed == 1
    assert synced.documents()["notes/a.md"].text == "Ash. Alder."
    os.utime(notes / "a.md", (5, 5))
    assert synced.project.json("index", "index.yml", "notes")["known"] == 1
    (notes / "a.md").write_bytes(b"PK\3\4\0\1")
    assert synced.sync("notes").failed == 1
    (notes / "a.md").unlink()
    assert synced.sync("notes").deleted == 1 and synced.failed() == 0


def test_a_dry_run_changes_nothing(synced, notes):
    (notes / "a.md").unlink()
    (notes / "b.md").write_text("Box.")
    (notes / "d.md").write_text("Date.")
    lines = synced.project.run("index", "index.yml", "notes", "--dry-run").stdout.splitlines()
    assert lines[:3] == [f"update {notes}/b.md", f"add {notes}/d.md", f"delete {notes}/a.md"]
    assert synced.documents()["notes/b.md"].text == "Beech. Birch." and not synced.encoded()
    assert (
        synced.project.json("index", "index.yml", "notes", "--dry-run", "-w", "new")["indexed"] == 3
    )
    assert not notes.with_name("new").exists()


def test_the_workspace_is_not_read(synced, notes):
    synced.sync(".")
    assert not [id for id in synced.documents() if id.startswith("workspace")]


def test_watch_follows_edits_and_outlasts_a_missing_folder(synced, notes):
    with synced.project.start("index", "index.yml", "notes", "--watch") as process:
        try:
            assert "watching" in process.stderr.readline()
            (notes / "a.md").rename(notes / "sub/d.md")
            wait_until(lambda: "notes/a.md" not in synced.documents())
            notes.rename(notes.with_name("away"))
            assert "error" in process.stderr.readline()
            notes.with_name("away").rename(notes)
            (notes / "e.md").write_text("Elm.")
            wait_until(lambda: "notes/e.md" in synced.documents())
        finally:
            process.send_signal(signal.SIGINT)
            process.communicate()
    assert process.returncode == 130 and len(synced.documents()) == 4


def test_watch_lists_only_edited_files_unless_one_is_gone_or_a_table(synced, notes):
    with synced.open() as flow:
        flow.sync([str(notes)])
        changes = rounds(flow.inputs([str(notes)]), flow.workspace)
        assert not next(changes)
        (notes / "sub/c.md").write_text("Cherry.")
        changed = next(changes)
        assert changed == {str(notes / "sub/c.md")}
        (notes / "a.md").unlink()
        report = flow.sync([str(notes)], changed=changed)
        assert (report.indexed, report.unchanged, report.deleted) == (1, 0, 0)
        assert not next(changes)
        (notes / "tags.csv").write_text("path,colour\n")
        assert not next(changes)
    assert synced.documents()["notes/sub/c.md"].text == "Cherry."


def test_a_file_that_was_just_written_gets_no_lasting_stamp(tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("a")
    monkeypatch.setattr(time, "time_ns", lambda: (tmp_path / "a.txt").stat().st_ctime_ns)
    first, second = (next(Folder(str(tmp_path)).files(lambda *_: True)) for _ in range(2))
    assert first.state != second.state


def _edit(folder, rng):
    def words():
        return " ".join(
            f"{rng.choice(['Ash', 'Elm', 'Oak', 'Yew'])}." for _ in range(rng.randint(0, 3))
        )

    files = sorted(path for path in folder.rglob("*") if path.is_file())
    old = rng.choice(files) if files else None
    suffix = old.suffix if old and rng.random() < 0.5 else rng.choice([".txt", ".md", ".csv"])
    new = folder / rng.choice(["", "x", "x/y", "z"]) / f"{rng.randrange(4)}{suffix}"
    new.parent.mkdir(parents=True, exist_ok=True)
    action = rng.choice(["write", "write", "edit", "rename", "delete", "touch", "drop folder"])
    if not old or action in ("write", "edit"):
        path = old if old and action == "edit" else new
        rows = "".join(f"{words()},{rng.randrange(2)}\n" for _ in range(rng.randint(0, 3)))
        path.write_text(f"text,n\n{rows}" if path.suffix == ".csv" else words())
    elif action == "rename":
        old.replace(new.with_suffix(old.suffix))
    elif action == "touch":
        os.utime(old, (0, rng.randrange(10**9)))
    elif action == "drop folder" and old.parent != folder:
        shutil.rmtree(old.parent)
    else:
        old.unlink()


@pytest.mark.parametrize("seed", range(3))
def test_after_random_changes_the_index_equals_a_fresh_one(synced, seed):
    rng, folder = random.Random(seed), synced.project.folder / "in"
    folder.mkdir()
    options = {"records": ["*.csv"], "allow_mass_delete": True}

    def stored(workspace):
        with Catalog(workspace) as catalog:
            docs = (catalog.document(doc.key) for doc in list(catalog.documents()))
            return {doc.id: doc.to_dict() for doc in docs}

    with synced.open() as flow:
        for step in range(1, 31):
            for _ in range(rng.randint(1, 4)):
                _edit(folder, rng)
            time.sleep(rng.choice([0, 0.04]))
            assert not flow.sync([str(folder)], **options).failed
            expected = {w.doc.id: w.doc.text for w in flow.read([str(folder)], records=["*.csv"])}
            assert {
                id: doc.get("text", "") for id, doc in stored(flow.workspace).items()
            } == expected
            if not step % 15:
                with synced.open(folder.with_name(f"fresh{step}")) as fresh:
                    fresh.sync([str(folder)], **options)
                assert stored(flow.workspace) == stored(fresh.workspace)


@pytest.mark.parametrize("source", ["notes", "notes/**/*.md", "file://{}/**/*.md", "file://{}"])
def test_a_subfolder_that_is_away_keeps_its_documents(synced, notes, source, monkeypatch):
    source = source.format(notes) if "{" in source else str(notes.parent / source)
    scandir, away = os.scandir, notes.with_name("away")

    def refusing(path):
        if str(path).endswith("/sub"):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    with synced.open(notes.with_name("second")) as flow:
        (notes / "sub/d.md").write_text("Date.")
        assert flow.sync([source]).indexed == 4
        with monkeypatch.context() as patch:
            patch.setattr(os, "scandir", refusing)
            report = flow.sync([source])
        assert (report.deleted, report.failed) == (0, 1)
        (notes / "sub").rename(away)
        for _ in ("missing", "empty"):
            with pytest.raises(RunError, match="missing or empty: sub"):
                flow.sync([source])
            assert len(synced.documents(flow.workspace)) == 4
            (notes / "sub/deeper").mkdir(parents=True, exist_ok=True)
        away.rename(notes / "renamed")
        assert flow.sync([source]).deleted == 2
        shutil.rmtree(notes / "renamed")
        assert flow.sync([source], allow_mass_delete=True).deleted == 2


@pytest.mark.parametrize("gone", ["sub/c.md", "sub"])
def test_the_last_file_of_a_subfolder_leaves_like_any_other(synced, notes, gone):
    (notes / gone).rename(notes.with_name("away"))
    assert synced.sync("notes").deleted == 1


def test_a_renamed_subfolder_may_hold_records_and_an_edit(synced, notes):
    synced.project.write("notes/sub/d.csv", "text\nDate.\nElm.\n")
    synced.sync("notes", records=["*.csv"])
    (notes / "sub").rename(notes / "new")
    (notes / "new/c.md").write_text("Cherry.")
    assert synced.sync("notes", records=["*.csv"]).deleted == 3


def test_an_excluded_subfolder_leaves_although_it_is_missing(synced, notes):
    synced.project.write("notes/sub/d.md", "Date.")
    synced.sync("notes")
    shutil.rmtree(notes / "sub")
    assert synced.sync("notes", exclude=["sub"]).deleted == 2


def test_a_lost_link_under_a_glob_deletes_nothing(synced, notes):
    nas = synced.project.write("nas/d.md", "Date.").parent
    (notes / "nas").symlink_to(nas)
    synced.sync("notes/**/*.md", follow_links=True)
    nas.rename(nas.with_name("away"))
    report = synced.sync("notes/**/*.md", follow_links=True)
    assert (report.deleted, report.failed) == (0, 1) and "notes/nas/d.md" in synced.documents()


def test_an_excluded_input_below_is_left_alone(synced, notes):
    synced.sync("notes/sub")
    (notes / "sub").rename(notes.with_name("away"))
    assert synced.sync("notes", exclude=["sub"]).deleted == 0


def test_a_table_that_is_cut_off_changes_nothing(synced):
    whole = "id,text,price\n" + "".join(f"{n},Blue desk.,5\n" for n in range(6))
    path = synced.project.write("a.csv", whole)
    synced.sync("a.csv")
    path.write_text(whole[: whole.index("4,") + 4])
    report = synced.sync("a.csv", prune=True)
    assert report.deleted == 0 and "cut off" in report.failures[0].error
    assert [doc.text for doc in synced.documents().values()] == ["Blue desk."] * 6
    path.write_text(whole.rstrip())
    assert synced.sync("a.csv", prune=True).unchanged == 6


def test_a_repeated_id_is_no_change(synced):
    rows = [{"id": 1, "text": "Ash."}, {"id": 1, "text": "Elm."}]
    with synced.open() as flow:
        flow.sync([str(path := synced.project.write("a.json", json.dumps(rows)))])
        path.write_text(json.dumps([*rows, {"id": 2, "text": "Oak."}]))
        report = flow.sync([str(path)])
        assert (report.indexed, report.unchanged) == (1, 2)
        assert synced.documents()["1"].text == "Elm."
        path.write_text(json.dumps(rows[:1]))
        assert flow.sync([str(path)]).indexed == 1 and synced.documents()["1"].text == "Ash."
