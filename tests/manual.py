"""Follow a page of the manual as a reader would, from its first example to its last.

A block that comes after a line such as "`shout.py`:" is saved under that name. Models are replaced
by stand-ins. An example that needs more than this machine is still parsed by the real parser.
"""

import configparser
import contextlib
import json
import os
import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import click
import graphql
import yaml
from media import encoded, picture

from flowrt.cli import main
from flowrt.server.access import load_tokens
from flowrt.spec.loader import load_spec
from support import ROOT, wait_until

STAND_INS = Path(__file__).with_name("stand_ins.py")
ADDRESS = re.compile(r"(localhost|127\.0\.0\.1):45678")
# These need a cluster or another server.
OUT_OF_REACH = re.compile(r"--ray|opensearch://")
_BLOCK = re.compile(r"(?:`([\w./-]+)`:\n\n)?^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
# For the pages that search without having indexed.
_INDEXED = "indexed"
_STUB = "import flowrt\nclass {}(flowrt.Executor):\n    def __init__(self, **given): ..."
_NEWS = [
    {"id": "report-17", "text": "Oil prices rose.", "year": 2020, "date": "2020-03-01"},
    {"id": "report-18", "text": "Wheat is cheap.", "year": 2020, "status": "draft"},
]


class Block(NamedTuple):
    name: str
    language: str
    text: str


def blocks_of(page):
    """Of the blocks that name no language, those of commands are shell, and the rest drawings."""
    for name, language, text in _BLOCK.findall(page.read_text()):
        yield Block(name, language or ("sh" if text.startswith("flowrt ") else "text"), text)


def furnish(project):
    """What the pages take for granted: the shipped flows, and a few files to index."""
    project.run("init")
    for path in project.folder.glob("flows/**/*.yml"):
        text = re.sub(r"uses: (Text\w+)", rf"uses: {STAND_INS}:\1", path.read_text())
        path.write_text(text.replace("!ImageEncoder", f"jtype: {STAND_INS}:ImageEncoder"))
    project.run("index", "flows/index.yml", project.records("corpus.jsonl", _NEWS), "-w", _INDEXED)
    for folder in ("notes", "docs"):
        project.write(f"{folder}/pricing.md", "We decided on a price per seat.")
    project.write("gifs/captions.csv", "path,caption\ndance.gif,a cat is dancing\n")
    project.write("Pictures/.keep", "")
    for folder in ("gifs", "Pictures", "."):
        (project.folder / folder / "dance.gif").write_bytes(encoded([picture(1), picture(2)]))
    launcher = project.write("bin/flowrt", f'#!/bin/sh\nexec {sys.executable} -m flowrt "$@"')
    launcher.chmod(0o755)


def check_command(words, whole=True):
    """`words` follow `flowrt`. A mention in a sentence may leave out arguments and values."""
    assert words[0] in main.commands, f"there is no `flowrt {words[0]}`"
    command = main.commands[words[0]]
    if whole:
        command.make_parser(click.Context(command)).parse_args(words[1:])
    known = {name for each in command.params for name in each.opts}
    assert {word for word in words if word.startswith("--")} <= known, words


class Reader(contextlib.ExitStack):
    """`printed` is what each command or program wrote to standard output."""

    def __init__(self, project):
        super().__init__()
        self.project, self.printed, self._address = project, [], None
        path = f"{project.folder}/bin:{os.environ['PATH']}"
        home, tests = str(project.folder), str(STAND_INS.parent)
        self._env = os.environ | {"HOME": home, "PATH": path, "PYTHONPATH": tests}

    def follow(self, page):
        blocks = list(blocks_of(page))
        for block in blocks:
            if block.name:
                self.project.write(block.name, block.text)
        for block in blocks:
            getattr(self, f"_{block.language}")(block)

    def _run(self, *command):
        options = {"cwd": self.project.folder, "env": self._env, "stdin": subprocess.DEVNULL}
        done = subprocess.run(command, capture_output=True, text=True, **options)
        assert done.returncode == 0, f"{command[-1]}\n{done.stdout}{done.stderr}"
        self.printed.append(done.stdout)
        return done.stdout

    def _need_workspace(self):
        if not self.project.workspace.exists():
            (self.project.folder / _INDEXED).rename(self.project.workspace)

    def _served(self, text):
        """The text, with the address of a real server in place of the default one."""
        if ADDRESS.search(text) and not self._address:
            self._need_workspace()
            log = self.project.folder / "server.log"
            options = {"env": self._env, "stderr": self.enter_context(log.open("w"))}
            server = self.project.start("serve", "flows/index.yml", "--port", 0, **options)
            self.enter_context(server)
            self.callback(server.terminate)
            wait_until(lambda: "serving on" in log.read_text() or server.poll() is not None)
            self._address = re.search(r"serving on http://([\d.:]+)", log.read_text())[1]
        return ADDRESS.sub(self._address or "", text)

    def _sh(self, block):
        for line in block.text.splitlines():
            match words := shlex.split(line, comments=True):
                case ["flowrt", name, *_]:
                    check_command(words[1:])
                    if name in ("search", "serve") or "--watch" in words:
                        continue  # It would never end. `_served` starts a server on demand.
                    if name not in ("init", "index", "run"):
                        self._need_workspace()
                    if not OUT_OF_REACH.search(line):
                        self._run("sh", "-c", line)
                case ["curl", *_]:
                    reply = self._run("sh", "-c", self._served(line) + " -sS --fail-with-body")
                    assert "failed" not in reply, reply
                case ["export", setting, *_]:
                    name = setting.partition("=")[0]
                    self._env[name] = self._run("sh", "-c", f"{line}; printf %s ${name}")
                case ["pip", "install", *packages]:
                    (setup := configparser.ConfigParser()).read(ROOT / "setup.cfg")
                    for extra in re.findall(r"(\w+)[],]", " ".join(packages)):
                        assert extra in setup["options.extras_require"], line
                case ["python", script, *_] | [script, *_]:
                    assert (ROOT / script).is_file(), f"no way to check: {line}"

    def _python(self, block):
        """A fragment gets the names that the text around it assumes."""
        if "flows/query.yml" in block.text:
            self._need_workspace()
        tests = "".join(f"\n{name}()" for name in re.findall(r"^def (test_\w+)", block.text, re.M))
        given = "from stand_ins import Flow, MyStore, docs, testing, tmp_path\n"
        code = block.text if block.name else given + self._served(block.text)
        self._run(sys.executable, "-c", code + tests)

    def _yaml(self, block):
        text = textwrap.dedent(block.text)
        value = yaml.safe_load(re.sub(r"\A!\w+|\$\{\w+\}", "", text))
        if isinstance(value, list) and "token" in value[0]:
            assert len(load_tokens(self.project.write("tokens.yml", text))) >= len(value)
            return
        if isinstance(value, list):
            text = "pods:\n" + block.text
        elif re.match("!(?!Flow)", text):
            text = f"pods: [{{name: only, uses: {self.project.write('executor.yml', text)}}}]"
        elif "pods" not in value:
            needed = {
                name for each in value.get("entityDependencies", {}).values() for name in each
            }
            if inputs := {*needed, *value.get("entityConfig", ())}:
                text += f"inputs: {json.dumps(dict.fromkeys(inputs, 'corpus.jsonl'))}\n"
            text += "pods: [{name: doc_idx, uses: DocumentIndexer}]"
        self._stub_files_in(text)
        load_spec(self.project.write(f"{_folder_for(text)}/example.yml", text))

    def _stub_files_in(self, text):
        for file, name in re.findall(r"(\w+\.py):(\w+)", text):
            if not (self.project.folder / file).exists():
                self.project.write(file, _STUB.format(name))
        for file in re.findall(r"[\w-]+\.graphql", text):
            self.project.write(file, "mutation ($user: ID!, $address: Address) { add }")

    def _json(self, block):
        try:
            json.loads(block.text)
        except ValueError:
            assert [json.loads(line) for line in block.text.splitlines()]

    def _graphql(self, block):
        graphql.parse(block.text)

    def _sql(self, block):
        assert block.name, "give the query a file name, and a command that runs it"

    _csv = _sql

    def _text(self, block):
        """Output, or a drawing."""


def _folder_for(flow):
    """A fragment that names one of the GIF flow's files belongs beside them."""
    return "flows/gif" if "index/doc.yml" in flow else "."
