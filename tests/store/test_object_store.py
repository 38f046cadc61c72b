"""Object store permissions, on SeaweedFS and on a mock server that follows S3's rules."""

import os

import pytest
from aiohttp import web

from perdure import Agent, File, PerdureError, TaskFailed
from perdure.core.errors import UnavailableError
from perdure.store.object_store import ObjectStore
from perdure.testing import call
from tests.support import http_mocks
from tests.support.api_server import SECRET
from tests.support.commands import assert_refused
from tests.support.files import build_image, draw_chart, run_seaweedfs

FILES_URL = "s3://files/perdure"
PERMISSIONS_BY_METHOD = {"PUT": "PutObject", "GET": "GetObject", "DELETE": "DeleteObject"}


def create_error_response(status, code):
    return web.Response(status=status, text=f"<Error><Code>{code}</Code></Error>", content_type="application/xml")


class MockS3Server:
    def __init__(self):
        self.objects = {}
        self.denied_permission = None
        self.is_down = False

    async def handle_request(self, request):
        if self.is_down:
            return create_error_response(503, "SlowDown")
        is_bulk_delete = request.method == "POST" and "delete" in request.query
        if self.denied_permission == ("DeleteObject" if is_bulk_delete else PERMISSIONS_BY_METHOD[request.method]):
            return create_error_response(403, "AccessDenied")
        if is_bulk_delete:
            key = (await request.text()).partition("<Key>")[2].partition("</Key>")[0]
            self.objects.pop(f"/files/{key}", None)
            return web.Response(text=f"<DeleteResult><Deleted><Key>{key}</Key></Deleted></DeleteResult>")
        if request.method == "DELETE":
            self.objects.pop(request.path, None)
            return web.Response(status=204)
        if request.method == "PUT":
            self.objects[request.path] = await request.read()
            return web.Response(headers={"ETag": '"1"'})
        if request.path not in self.objects:
            return (
                create_error_response(403, "AccessDenied")
                if self.denied_permission == "ListBucket"
                else create_error_response(404, "NoSuchKey")
            )
        headers = {"ETag": '"1"', "Last-Modified": "Fri, 01 Jan 2027 00:00:00 GMT"}
        return web.Response(body=self.objects[request.path], headers=headers)


@pytest.fixture
async def s3(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    server = MockS3Server()
    async with http_mocks.serve_http(server.handle_request) as url:
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-a-real-key")
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        yield server


@pytest.mark.parametrize("permission", ["PutObject", "GetObject", "DeleteObject", "ListBucket"])
async def test_a_missing_permission_is_named_when_a_worker_starts(start_harness, s3, permission):
    s3.denied_permission = permission
    with pytest.raises(PerdureError, match=f"denied .*s3:{permission}") as error_info:
        await start_harness(Agent("a"), files_url=FILES_URL)
    assert not isinstance(error_info.value, UnavailableError)
    assert len(s3.objects) == (permission == "DeleteObject")


async def test_a_missing_permission_is_named_when_the_server_starts(project, run_cli, s3):
    s3.denied_permission = "GetObject"
    variables = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
    variables |= {
        "PERDURE_DATABASE_URL": project.sqlite_url,
        "PERDURE_AUTH_SECRET": SECRET,
        "PERDURE_FILES_URL": FILES_URL,
    }
    app_path = project.write_file("from perdure import Agent\na = Agent('a', public=True)")
    assert_refused(await run_cli("serve", app_path, **variables), "s3:GetObject")


async def test_a_503_response_raises_unavailable_error(s3):
    s3.is_down = True
    with pytest.raises(UnavailableError, match="SlowDown"):
        await ObjectStore(FILES_URL).check_access()


async def test_a_read_that_is_denied_later_fails_the_task_with_the_cause(start_harness, s3):
    harness = await start_harness(Agent("a"), "Read.", files_url=FILES_URL)
    upload = await harness.client.upload(File("a.txt", data="Hello."))
    s3.denied_permission = "GetObject"
    with pytest.raises(TaskFailed, match="s3:GetObject"):
        await harness.run("Read.", files=[upload])


async def test_a_tools_file_is_not_lost_when_writing_is_denied_later(start_harness, s3):
    harness = await start_harness(Agent("a", tools=[draw_chart]), call("draw"), "Drawn.", files_url=FILES_URL)
    s3.denied_permission = "PutObject"
    [chart] = (await harness.run("Draw.", user="ann")).files
    assert (await harness.client.file(chart.id, user="ann")).data == build_image()
    deletion_report = await harness.client.forget("ann")
    assert deletion_report.files == 1
    assert "versioning" in deletion_report.out_of_reach[-1]


async def test_a_denied_upload_is_a_server_error_that_names_no_bucket(start_api_server, s3):
    api_client = await start_api_server(Agent("a", public=True), files_url=FILES_URL)
    s3.denied_permission = "PutObject"
    response = await api_client.post("/v1/files", files={"file": ("a.txt", b"Hello.")})
    assert response.status_code == 500
    assert "s3://" not in response.text


@pytest.mark.server
async def test_seaweedfs_errors_name_the_missing_permission(monkeypatch):
    identities = {"reader": ["Read", "List"], "writer": ["Write", "List"]}
    with run_seaweedfs(monkeypatch, identities):
        await ObjectStore(FILES_URL).check_access()
        for key_id, expected_cause in {
            "reader": "PutObject",
            "writer": "GetObject",
            "nobody": "InvalidAccessKeyId",
        }.items():
            monkeypatch.setenv("AWS_ACCESS_KEY_ID", key_id)
            with pytest.raises(PerdureError, match=f"denied .*{expected_cause}"):
                await ObjectStore(FILES_URL).check_access()
