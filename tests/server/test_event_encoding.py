from perdure import Agent


async def test_a_unicode_line_separator_does_not_split_an_event(start_api_server):
    answer = "One\u2028two\u2029three\x85four"
    api_client = await start_api_server(Agent("a", public=True), answer)
    task_id = await api_client.start_task()
    assert (await api_client.read_events(task_id))[-1]["text"] == answer
    assert (await api_client.get(f"/v1/tasks/{task_id}/events")).text.isascii()
