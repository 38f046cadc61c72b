"""Sample files, tools that accept and return files, and an S3-compatible server."""

import base64
import fcntl
import io
import json
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

from obstore.exceptions import BaseError
from obstore.store import S3Store
from PIL import Image

from perdure import File, tool
from perdure.core.settings import Settings
from perdure.services.local_servers.processes import LOOPBACK_HOST, find_free_ports, spawn_server, wait_until_ready
from perdure.services.local_servers.programs import ensure_program
from tests.support.servers import run_blocking


def build_image(image_format="PNG", size=(8, 8), color="red", **options):
    """Return an encoded image of one color. `options` are passed to Pillow's encoder."""
    output = io.BytesIO()
    Image.new("RGB", size, color).save(output, image_format, **options)
    return output.getvalue()


def build_inline_file(name, data, **fields):
    """Return the JSON form of an inline file for a task's `files`."""
    return {"name": name, "data": base64.b64encode(data).decode(), **fields}


def list_sent_files(request):
    """Return the media type and the bytes of each image or PDF in a model request."""
    files = []
    for message in request.messages:
        if not isinstance(message["content"], list):
            continue
        for part in message["content"]:
            data_url = part["image_url"]["url"] if "image_url" in part else part.get("file", {}).get("file_data")
            if data_url:
                media_type, _, base64_data = data_url.removeprefix("data:").partition(";base64,")
                files.append((media_type, base64.b64decode(base64_data)))
    return files


@tool(name="draw", effect="read")
def draw_chart(colour: str = "red") -> File:
    """Draw a chart."""
    return File("chart.png", data=build_image(color=colour))


def create_post_tool():
    """Return a tool named `post` that accepts a file, and the list to which it appends each file."""
    posted_files = []

    def post_file(file: File) -> str:
        posted_files.append(file)
        return "Posted."

    return tool(post_file, name="post"), posted_files


@contextmanager
def run_seaweedfs(monkeypatch, actions_by_key_id=None):
    """Start SeaweedFS, point the AWS variables at it, and yield its bucket `files`. All keys have the same secret."""
    executable = run_blocking(ensure_program("weed", "seaweedfs", Settings.load().cache))
    ports = iter(find_free_ports(8))
    with tempfile.TemporaryDirectory(prefix="perdure-seaweed-") as directory:
        lease_path = Path(directory, "lease")
        log_path = Path(directory, "server.log")
        ports_by_flag = {
            f"{service}.port{suffix}": next(ports)
            for service in ("master", "volume", "filer", "s3")
            for suffix in ("", ".grpc")
        }
        command = [
            executable,
            "server",
            "-s3",
            f"-dir={directory}",
            f"-ip={LOOPBACK_HOST}",
            f"-ip.bind={LOOPBACK_HOST}",
            "-s3.port.iceberg=0",
        ]
        command += ["-master.telemetry=false", "-volume.preStopSeconds=0", "-master.volumeSizeLimitMB=100"]
        command += ["-master.peers=none", *(f"-{flag}={port}" for flag, port in ports_by_flag.items())]
        identities = [
            {"name": key_id, "actions": actions, "credentials": [{"accessKey": key_id, "secretKey": "not-a-real-key"}]}
            for key_id, actions in {"test": ["Admin"], **(actions_by_key_id or {})}.items()
        ]
        Path(directory, "s3.json").write_text(json.dumps({"identities": identities}))
        command.append(f"-s3.config={directory}/s3.json")
        for variable in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(variable)
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-a-real-key")
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{LOOPBACK_HOST}:{ports_by_flag['s3.port']}")
        bucket = S3Store("files", client_options={"allow_http": True}, retry_config={"max_retries": 0})

        async def is_bucket_writable():
            try:
                return bool(bucket.put("ready", b"yes"))  # this also creates the bucket
            except BaseError, OSError:
                return False

        with lease_path.open("ab") as lease_file:
            fcntl.flock(lease_file, fcntl.LOCK_SH)
            supervisor = spawn_server(command, lease_path=lease_path, log_path=log_path)
            run_blocking(
                wait_until_ready(
                    "SeaweedFS",
                    is_bucket_writable,
                    is_alive=lambda: supervisor.returncode is None,
                    log_path=log_path,
                    remedy="",
                )
            )
            yield bucket
        supervisor.wait()
