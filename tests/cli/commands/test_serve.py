"""`perdure serve`, `perdure token`, and the server in `perdure dev`."""

import re

import httpx2

from perdure.services.local_servers.processes import find_free_ports
from tests.support.api_server import SECRET, ApiClient
from tests.support.commands import assert_refused
from tests.support.processes import wait_until

APP = """
from perdure import Agent
a = Agent("a", public=True)
"""


async def test_serve_runs_a_task_on_a_separate_worker_process(project, run_cli):
    project.script_model("Hi.")
    project.env["PERDURE_DATABASE_URL"] = project.sqlite_url
    [port] = find_free_ports(1)
    assert_refused(await run_cli("serve", project.write_file(APP)), "does not start without authentication")
    assert_refused(await run_cli("token", "--user", "ann"), "no secret")
    project.env["PERDURE_AUTH_SECRET"] = SECRET
    assert_refused(await run_cli("token", "--user", "ann"), "--tenant")
    assert_refused(await run_cli("token", "--user", "ann", "--tenant", "acme", "--expires", "soon"), "duration")
    token = (await run_cli("token", "--user", "ann", "--tenant", "acme")).stdout.strip()
    server = project.spawn_command("serve", "app.py", "--port", port)
    await project.start_worker()
    await wait_until(lambda: "server running" in server.stderr.read_text())
    async with httpx2.AsyncClient(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as http:
        api = ApiClient(http)
        assert (await api.read_events(await api.start_task(by=token), token))[-1]["text"] == "Hi."
        assert (await http.get("/signin", params={"token": token})).status_code == 303
    assert_refused(await run_cli("serve", "app.py", "--port", port), "Cannot listen")
    server.terminate()
    server_result = await project.wait_for_exit(server)
    assert server_result.exit_code == 0
    assert token not in server_result.stderr


async def test_dev_prints_a_link_that_signs_you_in_and_token_uses_its_secret(project, run_cli):
    project.script_model()
    dev_process = project.spawn_command("dev", project.write_file(APP))
    dev_link = (await wait_until(lambda: re.search(r"Inbox +(\S+)", dev_process.stdout.read_text())))[1]
    token_link = (await run_cli("token", "--user", "kim", "--role", "finance", "--link")).stdout.strip()
    for url, name in ((dev_link, "you"), (token_link, "kim")):
        async with httpx2.AsyncClient(follow_redirects=True, trust_env=False) as http:
            page = await http.get(url)
            assert (page.url.host, page.url.path) == ("127.0.0.1", "/inbox")
            assert f"<bdi>{name}</bdi>" in page.text
