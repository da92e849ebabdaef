"""`hf:` sources, against a stand-in for the hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import huggingface_hub.constants
import huggingface_hub.hf_api
import pytest
from command_line import ternary

from ternary.errors import TernaryError
from ternary.system import packings
from ternary.system.hub import resolve_checkpoint, resolve_model

REVISIONS = {"main": "c" * 40, "v2": "d" * 40, "refs/pr/1": "e" * 40, "d" * 40: "d" * 40}
REPOSITORIES = {
    "one": ["README.md", "mö del.gguf", "kernel_config.ini"],
    "many": ["a.gguf", "b.gguf", "q/big-00001-of-00002.gguf", "q/big-00002-of-00002.gguf"],
    "split": ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf"],
    "broken": ["m-00001-of-00002.gguf"],
    "packed": ["B-Q2_0.gguf", "B-PTQ1_0.gguf", "B-PQ2_0.gguf", "B-mmproj-Q8_0.gguf", "B-DFlash2-Q8_0.gguf"],
    "checkpoint": ["config.json", "model.safetensors", "tokenizer.json", "model.py", "onnx/model.onnx"],
}


class Hub(BaseHTTPRequestHandler):
    """Each file's content is its name."""

    def do_GET(self):
        path = urlsplit(self.path).path
        self.server.requests.append((self.command, path))
        _, name, action, *rest = map(unquote, path.removeprefix("/api/models").strip("/").split("/"))
        if name not in REPOSITORIES:
            gated = name == "gated"
            return self.reply(403 if gated else 404, b"", {"X-Error-Code": "GatedRepo" if gated else "RepoNotFound"})
        if rest[0] not in REVISIONS:
            return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        if action == "tree":
            files = [{"type": "file", "path": file, "size": len(file), "oid": "0"} for file in REPOSITORIES[name]]
            return self.reply(200, json.dumps(files).encode(), {})
        content = "/".join(rest[1:]).encode()
        return self.reply(
            200, content, {"X-Repo-Commit": REVISIONS[rest[0]], "ETag": hashlib.sha1(content).hexdigest()}
        )

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.requests = []
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    settings = {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    yield server
    server.shutdown()
    server.server_close()


def beside(path):
    return sorted(file.name for file in path.parent.iterdir())


def test_a_local_path_never_causes_a_download(hub):
    for resolve in (resolve_model, resolve_checkpoint):
        assert resolve("owner/one") == resolve(Path("owner/one")) == Path("owner/one")
    assert hub.requests == []


def test_the_only_gguf_comes_with_its_tile_sizes_silently_and_once(hub, capfd):
    path = resolve_model("hf:owner/one")
    assert path.read_text(encoding="utf-8") == "mö del.gguf" and beside(path) == ["kernel_config.ini", "mö del.gguf"]
    assert capfd.readouterr() == ("", "")
    hub.requests.clear()
    assert resolve_model("hf:owner/one/mö del.gguf") == path
    assert not [url for method, url in hub.requests if method == "GET" and "/resolve/" in url]


def test_a_timeout_of_decades_is_no_error(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    assert resolve_model("hf:owner/one").name == "mö del.gguf"


@pytest.mark.parametrize("source", ["split", "many/q", "many/q/big-00002-of-00002.gguf"])
def test_all_parts_of_a_split_file(source):
    path = resolve_model(f"hf:owner/{source}")
    assert path.name.endswith("-00001-of-00002.gguf") and len(beside(path)) == 2


def test_the_cache_serves_when_the_hub_is_out_of_reach(monkeypatch):
    path = resolve_model("hf:owner/many/b.gguf")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert resolve_model("hf:owner/many/b.gguf") == path
    with pytest.raises(TernaryError, match="only the cache was searched"):
        resolve_model("hf:owner/many/a.gguf")
    with pytest.raises(TernaryError, match="cannot download hf:owner/one"):
        resolve_model("hf:owner/one")


def test_offline_a_name_means_what_it_means_online(monkeypatch):
    only, folder = resolve_model("hf:owner/one"), resolve_model("hf:owner/many/q")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert (resolve_model("hf:owner/one"), resolve_model("hf:owner/many/q")) == (only, folder)
    for resolve in (resolve_model, resolve_checkpoint):
        with pytest.raises(TernaryError, match=r"several models.*a\.gguf, b\.gguf"):
            resolve("hf:owner/many")


def test_offline_a_file_that_another_program_cached_has_to_be_named(monkeypatch):
    path = Path(huggingface_hub.hf_hub_download("owner/many", "b.gguf"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(TernaryError, match=r"as hf:owner/many/FILE: b\.gguf$"):
        resolve_model("hf:owner/many")
    assert resolve_model("hf:owner/many/b.gguf") == path


def test_offline_a_model_is_not_used_without_the_files_beside_it(monkeypatch):
    (resolve_checkpoint("hf:owner/checkpoint") / "tokenizer.json").unlink()
    resolve_model("hf:owner/one").with_name("kernel_config.ini").unlink()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    for name, missing in (("checkpoint", "tokenizer.json"), ("one", "kernel_config.ini")):
        with pytest.raises(TernaryError, match=f"needs {missing}"):
            resolve_checkpoint(f"hf:owner/{name}")


def test_of_several_packings_one_is_chosen_and_named(caplog, monkeypatch):
    caplog.set_level("INFO", "ternary")
    path = resolve_model("hf:owner/packed")
    assert beside(path) == ["B-PTQ1_0.gguf"] and "using B-PTQ1_0.gguf" in caplog.text
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert resolve_model("hf:owner/packed") == path


@pytest.mark.parametrize(
    ("source", "revision"),
    [
        ("hf:owner/packed:q2_0", "main"),
        ("hf:owner/packed@v2:Q2_0", "v2"),
        ("hf:owner/packed:Q2_0@v2", "v2"),
        ("hf://owner/packed@refs/pr/1/B-Q2_0.gguf", "refs/pr/1"),
        (f"hf:owner/packed@{'d' * 40}:Q2_0", "v2"),
    ],
)
def test_a_type_and_a_revision_online_and_offline(source, revision, monkeypatch):
    path = resolve_model(source)
    assert (path.parent.name, path.name) == (REVISIONS[revision], "B-Q2_0.gguf")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert resolve_model(source) == path


def test_offline_one_revision_does_not_stand_in_for_another(monkeypatch):
    resolve_model("hf:owner/one")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(TernaryError, match="cannot download hf:owner/one@v2"):
        resolve_model("hf:owner/one@v2")


@pytest.mark.parametrize("flags", ["-hf owner/packed:PQ2_0", "-hfr owner/packed:Q2_0 -hff B-PQ2_0.gguf"])
def test_llama_cpps_flags_name_a_file(flags, hub):
    ternary("tokenize", "-p", "a", *flags.split())
    assert {url for _, url in hub.requests if "/resolve/" in url} == {"/owner/packed/resolve/main/B-PQ2_0.gguf"}


@pytest.mark.parametrize(
    ("names", "type_name", "chosen"),
    [
        ("B-4B-PQ2_0-MTP-Q8_0 B-4B-PQ2_0 B-4B-F16 mmproj-B-4B-BF16", None, "B-4B-PQ2_0"),
        ("B-2.5-27B-PTQ1_0-mtp B-2.5-27B-PQ2_0 B-2.5-27B-PTQ1_0", None, "B-2.5-27B-PTQ1_0"),
        ("B-2.5-27B-PTQ1_0-mtp B-2.5-27B-PTQ1_0", "mtp", "B-2.5-27B-PTQ1_0-mtp"),
        ("B-Q1_0 B-dspark-Q4_1 B-dspark-bf16 B-F16 mtp-B-Q8_0", None, "B-Q1_0"),
        ("B-Q2_0_g64 B-Q2_0 B-F16", None, "B-Q2_0"),
        ("B-Q2_0_g64 B-Q2_0 B-PQ2_0", "q2_0_g64", "B-Q2_0_g64"),
        ("B-TQ2_0 B-PQ2_0", "Q2_0", None),
        ("e-0.6b-bf16-i2_s e-0.6b-bf16", None, "e-0.6b-bf16-i2_s"),
        ("e-0.6b-bf16-i2_s e-0.6b-bf16", "BF16", "e-0.6b-bf16"),
        ("m-TQ2_0-head-Q4_K m-TQ1_0-head-Q4_K", None, "m-TQ1_0-head-Q4_K"),
        ("m.Q8_0 m.Q4_K_M m.Q2_K m-UD-TQ1_0 m.IQ1_S imatrix", None, "m.Q4_K_M"),
        ("m.Q8_0 m.Q4_K_S m.Q4_K_M", "Q4_K", "m.Q4_K_M"),
        ("Q8_0/m-Q8_0-00001-of-00002 m-f16", None, "Q8_0/m-Q8_0-00001-of-00002"),
        ("Draft-Writer-Q8_0 Draft-Writer-F16", None, "Draft-Writer-Q8_0"),
        ("m-1B-TQ2_0 m-3B-TQ2_0", None, None),
        ("m-base-Q8_0 m-instruct-Q4_0", None, None),
        ("mmproj-F16", None, None),
    ],
)
def test_the_choice_among_files(names, type_name, chosen):
    files = [name + ".gguf" for name in names.split()]
    for order in (files, files[::-1]):
        assert packings.choose(packings.language_models(order, type_name)) == (chosen and chosen + ".gguf")


def test_a_checkpoint_brings_only_what_conversion_reads():
    folder = resolve_checkpoint("hf:owner/checkpoint")
    assert beside(folder / "config.json") == ["config.json", "model.safetensors", "tokenizer.json"]
    assert resolve_checkpoint("hf:owner/many/a.gguf").name == "a.gguf"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("hf:owner/many", r"several models.*a\.gguf, b\.gguf, q/big-00001-of-00002\.gguf$"),
        ("hf:owner/many/c.gguf", r"no GGUF file c\.gguf; it has a\.gguf"),
        ("hf:owner/checkpoint", "ternary convert hf:owner/checkpoint"),
        ("hf:owner/broken", r"m-00002-of-00002\.gguf is missing"),
        ("hf:owner/packed:Q8_0", r"no GGUF file of type Q8_0; it has B-DFlash2"),
        ("hf:owner/packed@v3", "no branch, tag or commit v3"),
        ("hf:owner/packed@..", "not of the form"),
        ("hf:owner/packed@%2E%2E%2Fx", "not of the form"),
        ("hf:owner/packed:", "not of the form"),
        ("hf:owner/absent", "no such repository"),
        ("hf:owner/gated", "is gated"),
        ("hf:owner", "not of the form"),
        ("hf:owner/one/../x.gguf", "not of the form"),
    ],
)
def test_errors_name_the_cause_and_download_nothing(source, cause, hub):
    with pytest.raises(TernaryError, match=cause):
        resolve_model(source)
    assert not [url for _, url in hub.requests if "/resolve/" in url]
