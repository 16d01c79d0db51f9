"""Models by name, through the Hub's real client and a small server that answers as the Hub does."""

import functools
import hashlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
from support.tiny_bert import tiny_config

from rawkernels.model import Bert, BertConfig, Pipeline
from rawkernels.model._hub.folder import model_folder

OLD, NEW = "a" * 40, "b" * 40
load = functools.partial(Bert.from_pretrained, backend="numpy")


class Hub(BaseHTTPRequestHandler):
    """Has "our/model", and the same as "our/gated" for those with the token "key"."""

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        _, name, kind, revision, *rest = path.removeprefix("/api/models").strip("/").split("/") + [""] * 4
        commit = hub.branches.get(revision or "main", revision)
        if hub.down:
            return self.answer(403 if kind == "resolve" else 400, X_Error_Message="Closed for repairs")
        if name not in ("model", "gated"):
            return self.answer(401, X_Error_Code="RepoNotFound")
        if commit not in hub.commits:
            return self.answer(404, X_Error_Code="RevisionNotFound")
        files = hub.commits[commit]
        tags = {file: hashlib.sha1(contents).hexdigest() for file, contents in files.items()}
        if kind == "tree":
            tree = [{"type": "file", "path": f, "size": len(files[f]), "oid": tags[f]} for f in files]
            return self.answer(200, json.dumps(tree).encode())
        if kind != "resolve":
            about = {"id": f"our/{name}", "sha": commit, "siblings": [{"rfilename": f} for f in files]}
            about["sha"] = hub.misnames.get(revision or "main", commit)
            return self.answer(200, json.dumps(about).encode())
        if name == "gated" and self.headers["Authorization"] != "Bearer key":
            return self.answer(401, X_Error_Code="GatedRepo")
        file = "/".join(filter(None, rest))
        if file not in files:
            return self.answer(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        hub.fetched.add(file)
        if self.command == "GET":
            hub.branches |= hub.moves
        return self.answer(200, files[file], ETag=f'"{tags[file]}"', X_Repo_Commit=commit)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The old commit has one layer in one file, and the new one two layers in a shard of its own naming."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.commits = {}
        for layers, commit in enumerate([OLD, NEW], 1):
            folder = tmp_path_factory.mktemp("model")
            Bert(tiny_config(num_hidden_layers=layers), backend="numpy").save_pretrained(folder)
            files = {path.name: path.read_bytes() for path in folder.iterdir()}
            server.commits[commit] = files | {"vocab.txt": b"[PAD]", "pytorch_model.bin": b"a pickle"}
        new, index = server.commits[NEW], {"weight_map": {"any": "part[1].safetensors"}}
        new["part[1].safetensors"] = new.pop("model.safetensors")
        new["model.safetensors.index.json"] = json.dumps(index).encode()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def hub(server, tmp_path, monkeypatch):
    """The server, as the only place that the client knows, with an empty cache and no token."""
    server.branches, server.moves, server.fetched, server.down = {"main": NEW, "v1": OLD}, {}, set(), False
    server.misnames = {}
    defaults = {"endpoint": f"http://127.0.0.1:{server.server_port}", "cache_dir": tmp_path, "token": False}
    for name in "hf_hub_download", "snapshot_download":
        monkeypatch.setattr(
            huggingface_hub, name, functools.partial(getattr(huggingface_hub, name), **defaults)
        )
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
    look_up, strays = socket.getaddrinfo, []

    def only_ours(host, port, *arguments, **options):
        if (host, port) != server.server_address:
            strays.append(host)
            raise OSError(f"{host} is not the test's server")
        return look_up(host, port, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_ours)
    monkeypatch.setenv("no_proxy", "*")
    yield server
    assert not strays


def test_only_what_is_needed_is_fetched(hub, tmp_path):
    assert BertConfig.from_pretrained("our/model", revision="v1").num_hidden_layers == 1
    assert hub.fetched == {"config.json", "vocab.txt"}
    load("our/model").save_pretrained(tmp_path / "saved")
    assert hub.fetched == hub.commits[NEW].keys() - {"pytorch_model.bin"}
    assert (tmp_path / "saved" / "vocab.txt").read_bytes() == b"[PAD]"


def test_a_pickle_is_fetched_where_there_are_no_safetensors(hub, monkeypatch):
    files = {name: content for name, content in hub.commits[OLD].items() if name != "model.safetensors"}
    files |= {"2_Dense/config.json": b"{}", "2_Dense/pytorch_model.bin": b"dense"}
    monkeypatch.setitem(hub.commits, OLD, files)
    with pytest.raises(ValueError, match=r"pytorch_model\.bin: got a damaged"):
        load("our/model", revision="v1")
    assert (model_folder("our/model", revision="v1") / "2_Dense/pytorch_model.bin").read_bytes() == b"dense"


def test_all_files_come_from_one_commit_though_the_branch_moves(hub):
    hub.moves = {"main": OLD}
    bert = load("our/model")
    assert (bert.config.num_hidden_layers, bert.source.name) == (2, NEW)


def test_a_pipeline_keeps_to_one_commit_too(hub, monkeypatch):
    vocabulary = b"[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\ntext\n"
    monkeypatch.setitem(hub.commits, NEW, hub.commits[NEW] | {"vocab.txt": vocabulary})
    hub.moves = {"main": OLD}
    vectors = Pipeline("our/model", "numpy").embed(["text"])
    assert (vectors == Pipeline(model_folder("our/model", revision=NEW), "numpy").embed(["text"])).all()


def test_a_mirror_that_names_a_commit_which_it_cannot_list(hub):
    hub.misnames = {"main": "c" * 40}
    assert load("our/model").source.name == NEW


def test_a_tokenizer_needs_no_configuration(hub, monkeypatch):
    monkeypatch.setitem(hub.commits, NEW, {"vocab.txt": b"[PAD]"})
    assert (model_folder("our/model", weights=False) / "vocab.txt").read_bytes() == b"[PAD]"


def test_a_gated_model_needs_its_token(hub):
    with pytest.raises(PermissionError, match=r"'our/gated' .* is gated .* set HF_TOKEN"):
        load("our/gated", revision="v1")
    assert load("our/gated", revision="v1", token="key").source.name == OLD


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("our/absent", {}, "shows no such model; if it is private, log in"),
        ("our/model", {"revision": "v2"}, "revision: got 'v2', expected a branch, tag or commit"),
        ("our/mo--del", {}, "neither a folder nor a name"),
        (
            "our/model",
            {"local_files_only": True},
            "not wholly in the .* cache, while local_files_only is set",
        ),
    ],
)
def test_what_cannot_be_found(hub, name, options, message):
    with pytest.raises(FileNotFoundError, match=message):
        load(name, **options)


@pytest.mark.parametrize("trouble", ["offline", "down"])
def test_the_cache_serves_without_the_hub(hub, trouble, monkeypatch):
    load("our/model", revision="v1")
    hub.down = True
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", trouble == "offline")
    assert load("our/model", revision="v1").source.name == OLD
    with pytest.raises(
        OSError, match="HF_HUB_OFFLINE is set" if trouble == "offline" else "Closed for repairs"
    ):
        load("our/model")
