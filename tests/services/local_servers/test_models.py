"""Downloading and converting models from a loopback hub, and serving a real model."""

import asyncio
import hashlib
import io
import json
import os
import re
import signal
import sys
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from pathlib import Path

import gguf
import httpx2
import ml_dtypes
import numpy as np
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as HttpServer
from huggingface_hub import constants
from safetensors.numpy import save

from perdure.core.errors import PerdureError
from perdure.core.settings import Settings
from perdure.core.utils.progress import show_progress
from perdure.services.local_servers import gguf_conversion
from perdure.services.local_servers.llama import serve_local_model
from perdure.services.local_servers.processes import find_free_ports
from perdure.services.local_servers.weights import choose_gguf_file, ensure_gguf_file
from tests.support.processes import wait_until

CHUNK_BYTES = constants.DOWNLOAD_CHUNK_SIZE
REVISION = "a" * 40
LARGE_GGUF = b"GGUF" + np.random.default_rng(0).bytes(2 * CHUNK_BYTES)
WEIGHTS = {
    name: np.random.default_rng(0).normal(size=shape).astype(ml_dtypes.bfloat16)
    for name, shape in {
        "model.embed_tokens.weight": (4, 32),
        "model.layers.0.self_attn.q_proj.weight": (8, 32),
        "model.norm.weight": (32,),
    }.items()
}


def build_checkpoint(**config_overrides: object) -> dict[str, bytes]:
    """Return the files of a tiny model, with one tensor in each shard."""
    config = {"model_type": "llama", "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    config |= {"num_attention_heads": 2, "head_dim": 4, "vocab_size": 4, "max_position_embeddings": 64}
    shards = {name: f"model-{number}.safetensors" for number, name in enumerate(WEIGHTS)}
    documents = {
        "config.json": config | {"rms_norm_eps": 1e-5} | config_overrides,
        "tokenizer.json": {
            "added_tokens": [],
            "pre_tokenizer": {"pretokenizers": [{"type": "Digits"}, {"type": "ByteLevel"}]},
            "model": {"vocab": {"a": 0, "b": 1, "ab": 2}, "merges": ["a b"]},
        },
        "tokenizer_config.json": {},
        "model.safetensors.index.json": {"weight_map": shards},
    }
    files = {name: json.dumps(document).encode() for name, document in documents.items()}
    return files | {file: save({name: WEIGHTS[name]}) for name, file in shards.items()}


def compute_sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


@dataclass
class Hub:
    """Serves `files` as the repository acme/tiny."""

    url: str = ""
    files: dict[str, bytes] = field(default_factory=dict)
    requests: list[tuple[str, int]] = field(default_factory=list)
    fault: str | None = None  # of the next download
    exempt_file: str | None = None  # a file to which `fault` does not apply

    async def handle_listing(self, request: web.Request) -> web.Response:
        self.requests.append(("listing", 0))
        files = [
            {"rfilename": name, "lfs": {"sha256": compute_sha256(data), "size": len(data), "pointerSize": 130}}
            for name, data in self.files.items()
        ]
        return web.json_response({"id": "acme/tiny", "sha": REVISION, "siblings": files})

    async def handle_file(self, request: web.Request) -> web.StreamResponse:
        name = request.match_info["name"]
        start = request.http_range.start or 0
        if request.method == "HEAD":
            data = self.files[name]
            headers = {"X-Repo-Commit": REVISION, "ETag": compute_sha256(data), "Content-Length": str(len(data))}
            xet_headers = {"X-Xet-Hash": compute_sha256(data), "X-Xet-Refresh-Route": f"{self.url}/xet-token"}
            return web.Response(headers=headers | (xet_headers if self.fault == "stall in Xet" else {}))
        self.requests.append((name, start))
        if name == self.exempt_file:
            return web.Response(body=self.files[name])
        body = self.files[name][start:]
        fault = self.fault
        self.fault = None
        if fault in (None, "damage"):
            return web.Response(status=206, body=body[::-1] if fault else body)
        response = web.StreamResponse(status=206, headers={"Content-Length": str(len(body))})
        await response.prepare(request)
        await response.write(body[:-1])
        if fault == "drop":
            request.transport.close()
        await wait_until(lambda: request.transport is None)
        return response

    async def handle_xet_token(self, request: web.Request) -> web.Response:
        token = {"X-Xet-Access-Token": "not-a-real-token", "X-Xet-Token-Expiration": str(2**32)}
        return web.Response(headers={"X-Xet-Cas-Url": f"{self.url}/xet", **token})

    async def handle_stalled_xet(self, request: web.Request) -> web.Response:
        self.requests.append(("xet", 0))
        self.fault = None
        await wait_until(lambda: request.transport is None)
        return web.Response(status=503)


def set_hub_endpoint(url: str, monkeypatch: pytest.MonkeyPatch) -> None:
    """The library reads HF_ENDPOINT when it is imported, so in this process its constants have to be set."""
    monkeypatch.setenv("HF_ENDPOINT", url)
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")


@pytest.fixture
async def hub(monkeypatch: pytest.MonkeyPatch, tmp_path_factory: pytest.TempPathFactory) -> AsyncIterator[Hub]:
    hub = Hub()
    app = web.Application()
    app.router.add_get("/api/models/acme/tiny", hub.handle_listing)
    app.router.add_get(f"/acme/tiny/resolve/{REVISION}/{{name:.+}}", hub.handle_file)
    app.router.add_get("/xet-token", hub.handle_xet_token)
    app.router.add_route("*", "/xet/{path:.+}", hub.handle_stalled_xet)
    async with HttpServer(app) as server:
        hub.url = f"http://127.0.0.1:{server.port}"
        set_hub_endpoint(hub.url, monkeypatch)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.delenv("HF_HUB_DISABLE_XET", raising=False)
        monkeypatch.setenv("HF_HOME", str(tmp_path_factory.mktemp("huggingface")))
        monkeypatch.setenv("HF_TOKEN", "not-a-real-token")
        yield hub


async def test_a_real_model_answers_and_reuses_the_cached_prompt_prefix():
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    request = {"messages": messages, "temperature": 0, "max_tokens": 12}
    async with (
        serve_local_model("HuggingFaceTB/SmolLM2-135M-Instruct", Settings(context_window=9000)) as model,
        httpx2.AsyncClient(base_url=model.base_url, timeout=120, trust_env=False) as client,
    ):
        first_response, second_response = [
            (await client.post("/chat/completions", json=request)).json() for _ in range(2)
        ]
        messages[0]["content"] = "word " * 10_000
        overflow_response = (await client.post("/chat/completions", json=request)).json()
    assert "Paris" in first_response["choices"][0]["message"]["content"]
    assert second_response["timings"]["prompt_n"] == 1
    assert first_response["model"] == model.name == "SmolLM2-135M-Instruct"
    assert model.context_window == overflow_response["error"]["n_ctx"] == 8192  # the model's maximum
    assert model.protocol == "json"  # its chat template does not render tools


TEMPLATE_WITH_TOOLS = """\
{% if tools %}<|im_start|>system
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}<|im_end|>
{% endif %}{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content or "" }}{% for call in message.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


async def test_a_model_whose_chat_template_has_tools_is_served_with_native_calls(tmp_path, monkeypatch):
    (tmp_path / "template.jinja").write_text(TEMPLATE_WITH_TOOLS)
    monkeypatch.setenv("LLAMA_ARG_CHAT_TEMPLATE_FILE", str(tmp_path / "template.jinja"))
    async with serve_local_model("HuggingFaceTB/SmolLM2-135M-Instruct", Settings()) as model:
        assert model.protocol == "native"


async def test_a_file_that_llama_cpp_cannot_load_is_reported(tmp_path):
    (tmp_path / "cut.gguf").write_bytes(b"GGUF\x03\0\0\0")
    # On a busy machine llama.cpp exits before it has written all of its log, so no line of that can be expected.
    with pytest.raises(PerdureError, match=r"stopped while starting.*cut\.gguf is a complete.*Its log ends:"):
        async with serve_local_model(str(tmp_path / "cut.gguf"), Settings()):
            pass


async def test_a_sharded_checkpoint_is_converted_once_and_only_the_result_is_kept(hub, tmp_path, capsys):
    hub.files = build_checkpoint() | {"onnx/model.onnx": b"not needed"}
    [path] = set(await asyncio.gather(*(ensure_gguf_file("acme/tiny", tmp_path) for _ in range(3))))

    assert sorted(name for name, _ in hub.requests) == sorted(["listing", *build_checkpoint()])
    assert [file for file in tmp_path.rglob("*") if file.is_file() and file.stat().st_size] == [path]
    assert re.search(r"(?s)Fetching acme/tiny .*kB, once\).*100% Downloading.*100% Converting", capsys.readouterr().err)
    tensors_by_name = {
        tensor.name: gguf.quants.dequantize(tensor.data, tensor.tensor_type) for tensor in gguf.GGUFReader(path).tensors
    }
    embedding, query, norm = (values.astype(np.float32) for values in WEIGHTS.values())
    np.testing.assert_allclose(tensors_by_name["token_embd.weight"], embedding, atol=0.02)
    np.testing.assert_allclose(tensors_by_name["blk.0.attn_q.weight"], query[[0, 2, 1, 3, 4, 6, 5, 7]], atol=0.02)
    np.testing.assert_array_equal(tensors_by_name["output_norm.weight"], norm)

    hub.requests.clear()
    assert await ensure_gguf_file("acme/tiny", tmp_path) == path
    assert hub.requests == []


@pytest.mark.parametrize(
    ("config_overrides", "reason"),
    [
        ({"model_type": "smollm3", "no_rope_layer_interval": 3}, "not every fourth"),
        ({"model_type": "qwen3"}, "its architecture is 'qwen3'"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "scaled rotary"),
        ({"attention_bias": True}, "attention_bias"),
    ],
)
async def test_an_unsupported_architecture_is_rejected_before_its_weights_are_fetched(
    hub, tmp_path, config_overrides, reason
):
    hub.files = build_checkpoint(**config_overrides)
    with pytest.raises(PerdureError, match=f"{reason}.*Use a GGUF build"):
        await ensure_gguf_file("acme/tiny", tmp_path)
    assert not [name for name, _ in hub.requests if name.endswith(".safetensors")]


async def test_smollm3_keeps_its_architecture_and_its_pre_tokenizer(hub, tmp_path):
    hub.files = build_checkpoint(model_type="smollm3")
    tokenizer = json.loads(hub.files["tokenizer.json"])
    tokenizer["pre_tokenizer"]["pretokenizers"][0] = {
        "type": "Split",
        "pattern": {"Regex": gguf_conversion._LLAMA_3_SPLIT_PATTERN},
    }
    hub.files["tokenizer.json"] = json.dumps(tokenizer).encode()
    fields = gguf.GGUFReader(await ensure_gguf_file("acme/tiny", tmp_path)).fields
    assert [fields[name].contents() for name in ("general.architecture", "tokenizer.ggml.pre")] == [
        "smollm3",
        "llama-bpe",
    ]


async def test_a_local_directory_is_not_modified_and_is_converted_again_when_it_changes(tmp_path):
    directory = tmp_path / "mine"
    directory.mkdir()
    for name, data in build_checkpoint().items():
        (directory / name).write_bytes(data)
    path = await ensure_gguf_file(str(directory), tmp_path / "cache")
    assert (
        await ensure_gguf_file(str(path.parent), tmp_path / "cache")
        == await ensure_gguf_file(str(path), tmp_path)
        == path
    )
    assert {file.name for file in directory.iterdir()} == build_checkpoint().keys()

    (directory / "model-0.safetensors").write_bytes(b"truncated")
    with pytest.raises(PerdureError, match="damaged or incomplete"):
        await ensure_gguf_file(str(directory), tmp_path / "cache")


@pytest.mark.parametrize(
    ("files", "expected_file"),
    [
        (["m-f16.gguf", "m-q2_k.gguf", "m-q4_k_m.gguf", "m-q8_0.gguf"], "m-q4_k_m.gguf"),
        (["mmproj-Q8_0.gguf", "z-F16.gguf"], "z-F16.gguf"),
        (["README.md", "model.gguf"], "model.gguf"),
        (["README.md"], None),
    ],
)
def test_the_preferred_quantization_is_chosen(files, expected_file):
    assert choose_gguf_file(files) == expected_file


async def test_all_shards_of_one_model_are_downloaded_from_a_gguf_repository(hub, tmp_path):
    parts = ["m-Q4_K_M-00001-of-00002.gguf", "m-Q4_K_M-00002-of-00002.gguf"]
    hub.files = {"m-Q8_0.gguf": b"GGUF8"} | {f"Q4/{part}": b"GGUF4" for part in reversed(parts)}
    path = await ensure_gguf_file("acme/tiny", tmp_path)
    assert path.name == parts[0]
    assert sorted(file.name for file in path.parent.iterdir()) == parts
    assert (await ensure_gguf_file("acme/tiny/m-Q8_0.gguf", tmp_path)).read_bytes() == b"GGUF8"


@pytest.mark.parametrize(("fault", "stalled_request"), [("stall", "m.gguf"), ("stall in Xet", "xet")])
async def test_ctrl_c_ends_a_stalled_download_and_the_next_one_cleans_up(
    hub, tmp_path, start_script, fault, stalled_request
):
    hub.files = {"m.gguf": LARGE_GGUF}
    hub.fault = fault
    script = """
import asyncio, pathlib, signal, sys
from perdure.services.local_servers.weights import ensure_gguf_file
signal.signal(signal.SIGINT, signal.default_int_handler)
asyncio.run(ensure_gguf_file("acme/tiny", pathlib.Path(sys.argv[1])))
"""
    process = await start_script(script, tmp_path)
    await wait_until(lambda: (stalled_request, 0) in hub.requests)
    process.send_signal(signal.SIGINT)
    assert await asyncio.wait_for(process.wait(), 10) == -signal.SIGINT

    assert (await ensure_gguf_file("acme/tiny", tmp_path)).read_bytes() == LARGE_GGUF
    assert not list(tmp_path.rglob("*.incomplete"))


async def test_a_corrupt_file_is_deleted_and_only_that_file_is_downloaded_again(hub, tmp_path):
    first_shard = "m-00001-of-00002.gguf"
    second_shard = "m-00002-of-00002.gguf"
    hub.files = {first_shard: b"GGUF1", second_shard: b"GGUF2"}
    hub.fault = "damage"
    hub.exempt_file = first_shard
    with pytest.raises(PerdureError, match=f"{second_shard} failed its SHA-256 check"):
        await ensure_gguf_file("acme/tiny", tmp_path)
    assert (await ensure_gguf_file("acme/tiny", tmp_path)).with_name(second_shard).read_bytes() == b"GGUF2"
    assert [name for name, _ in hub.requests] == ["listing", first_shard, second_shard, "listing", second_shard]


async def test_a_dropped_connection_is_resumed(hub, tmp_path):
    hub.files = {"m.gguf": LARGE_GGUF}
    hub.fault = "drop"
    assert (await ensure_gguf_file("acme/tiny", tmp_path)).read_bytes() == LARGE_GGUF
    assert hub.requests[-1][1] >= CHUNK_BYTES


@pytest.mark.parametrize("variable", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
async def test_a_download_works_with_a_timeout_that_overflows_a_socket(hub, tmp_path, variable):
    hub.files = {"m.gguf": LARGE_GGUF}
    hub.fault = "drop"
    program = (
        "import asyncio, pathlib, sys; from perdure.services.local_servers.weights import ensure_gguf_file; "
        "asyncio.run(ensure_gguf_file('acme/tiny', pathlib.Path(sys.argv[1])))"
    )
    environment = {**os.environ, variable: "1500000000"}
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", program, tmp_path, env=environment)
    assert await process.wait() == 0
    assert next(tmp_path.rglob("m.gguf")).read_bytes() == LARGE_GGUF


async def test_offline_mode_is_reported_as_the_cause(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(PerdureError, match="HF_HUB_OFFLINE is set"):
        await ensure_gguf_file("acme/tiny", tmp_path)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("", "neither an existing file or directory"),
        ("models/missing.gguf", "neither an existing file or directory"),
        ("../missing", "neither an existing file or directory"),
        (__file__, "is not a GGUF file"),
        (str(Path(__file__).parent), "no GGUF file and no config.json"),
        ("acme/typo", "answered 404 for acme/typo. Check its name"),
        ("acme/tiny/typo.gguf", "Name one of its GGUF files: m.gguf"),
    ],
    ids=["empty", "missing-file", "missing-directory", "other-file", "other-directory", "repository", "hub-file"],
)
async def test_an_invalid_model_name_is_rejected_with_the_remedy(hub, tmp_path, spec, message):
    hub.files = {"m.gguf": b"GGUF"}
    with pytest.raises(PerdureError, match=message):
        await ensure_gguf_file(spec, tmp_path)


async def test_an_unreachable_hub_is_reported_with_the_remedy(hub, tmp_path, monkeypatch):
    set_hub_endpoint(f"http://127.0.0.1:{find_free_ports(1)[0]}", monkeypatch)
    with pytest.raises(PerdureError, match=r"Could not fetch acme/tiny .* Check the network"):
        await ensure_gguf_file("acme/tiny", tmp_path)


@pytest.mark.parametrize(
    ("is_terminal", "expected_pattern"), [(True, r"━.*100%.*Work"), (False, r"^( *\d*0% Work\n){11}$")]
)
def test_progress_is_a_bar_on_a_terminal_and_a_few_lines_elsewhere(monkeypatch, is_terminal, expected_pattern):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    with show_progress() as update_progress:
        for completed_count in range(1001):
            update_progress("Work", completed_count, 1000)
    assert re.search(expected_pattern, stream.getvalue())
