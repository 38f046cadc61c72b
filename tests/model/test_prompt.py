"""Result clipping and prompt compaction."""

import re
from itertools import count

import pytest

from perdure import Budget
from perdure.testing import Raw, call
from tests.support.models import disable_transcript_cache
from tests.support.shop import shop as shop


def list_page_numbers(request):
    return [int(page) for page in re.findall(r"page (\d+):", request.text)]


async def test_a_4_mb_result_is_clipped_and_the_model_reads_the_rest(start_harness, shop):
    def read_next_page(request):
        result_id, offset = re.search(r'id="(\w+)" and offset=(\d+)', request.last).groups()
        return [
            call("read_result", id=result_id, offset=int(offset)),
            call("read_result", id=result_id, offset=3_999_990),
        ]

    harness = await start_harness(
        shop.create_agent(), call("leaflet", page=1, length=4_000_000), read_next_page, "Read."
    )
    result = await harness.run("Read.")
    first_request, clipped_request, paged_request = harness.model.requests
    assert "read_result" not in first_request.tools
    assert "read_result" in clipped_request.tools
    assert clipped_request.last.startswith("page 1:")
    assert len(clipped_request.last) < 21_000
    assert "characters 20000 to 40000 of 4000000" in paged_request.results[1]
    assert paged_request.results[2] == "x" * 10 + "\n[These are characters 3999990 to 4000000 of 4000000.]"
    history = await harness.client.temporal.get_workflow_handle(result.task_id).fetch_history()
    assert sum(event.ByteSize() for event in history.events) < 30_000


async def test_parallel_results_that_overfill_the_window_are_clipped_further(start_harness, shop):
    calls = [call("leaflet", page=page, length=1500) for page in range(8)]
    harness = await start_harness(shop.create_agent(), calls, "Read.", context_window=3000)
    await harness.run("Read.")
    request = harness.model.requests[1]
    assert list_page_numbers(request) == list(range(8))
    assert len(request.text) < 6750
    assert "read_result" in request.tools


async def test_compaction_drops_the_oldest_exchanges_and_keeps_instructions_and_goal(start_harness, shop):
    calls = [[call("leaflet", page=page, length=500), call("leaflet", page=page + 1)] for page in range(0, 16, 2)]
    harness = await start_harness(shop.create_agent(), *calls, "Read.", context_window=3000)
    assert (await harness.run("Read it all.")).status == "completed"
    for step, request in enumerate(harness.model.requests[1:], 1):
        page_numbers = list_page_numbers(request)
        assert page_numbers == list(range(page_numbers[0], 2 * step))
        assert page_numbers[0] % 2 == 0
        assert request.text.startswith("Serve the shop.\nRead it all.")
        assert len(request.text) < 6750
    assert page_numbers[0] > 0


def create_summary_script(steps, build_summary):
    pages = count()
    summaries = count(1)

    def respond(request):
        if "Summarise" in request.last:
            return build_summary(next(summaries))
        return call("leaflet", page=page) if (page := next(pages)) < steps else "Read."

    return respond


async def test_with_summarise_every_dropped_step_is_in_a_summary(start_harness, shop):
    agent = shop.create_agent(compaction="summarise", budget=Budget(steps=30))
    harness = await start_harness(agent, create_summary_script(10, "Digest {}.".format), context_window=2500)
    result = await harness.run("Read.")
    requests = harness.model.requests
    summaries = [request for request in requests if "Summarise" in request.last]
    assert len(summaries) > 1
    assert result.usage.steps == len(requests)
    assert "Digest 1." in summaries[1].text
    assert not summaries[0].tools
    assert f"Digest {len(summaries)}." in requests[-1].text
    assert [page for request in [*summaries, requests[-1]] for page in list_page_numbers(request)] == list(range(10))


async def test_an_empty_summary_does_not_overwrite_the_previous_one(start_harness, shop):
    agent = shop.create_agent(compaction="summarise", budget=Budget(steps=30))
    harness = await start_harness(
        agent, create_summary_script(10, lambda n: "Digest." if n == 1 else ""), context_window=2500
    )
    await harness.run("Read.")
    assert sum("Summarise" in request.last for request in harness.model.requests) > 1
    assert "Digest." in harness.model.requests[-1].text


async def test_an_overflow_that_the_provider_reports_is_summarised_too(start_harness, shop):
    overflow = Raw({"error": {"message": "Too long.", "code": "context_length_exceeded"}}, 400)
    pages = [call("leaflet", page=page) for page in range(3)]
    harness = await start_harness(shop.create_agent(compaction="summarise"), *pages, overflow, "Digest.", "Read.")
    assert (await harness.run("Read.")).answer == "Read."
    assert "Digest." in harness.model.requests[-1].text
    assert 0 not in list_page_numbers(harness.model.requests[-1])


@pytest.mark.parametrize("context_window", [100_000, 2000], ids=["whole", "compacted"])
async def test_a_run_continues_as_new_and_a_cold_worker_sends_the_same_prompts(
    start_harness, shop, database_url, context_window
):
    settings = {"history_events": 20, "database_url": database_url, "context_window": context_window}
    prompts = []
    for is_cache_disabled in (False, True):
        harness = await start_harness(
            shop.create_agent(), *(call("leaflet", page=page) for page in range(6)), "Read.", **settings
        )
        if is_cache_disabled:
            disable_transcript_cache(harness)
        result = await harness.run("Read \0.")
        assert result.answer == "Read."
        assert result.usage.steps == 7
        assert result.usage.tool_calls == 6
        history = await harness.client.temporal.get_workflow_handle(result.task_id).fetch_history()
        assert history.events[0].workflow_execution_started_event_attributes.continued_execution_run_id
        prompts.append([request.text for request in harness.model.requests])
    assert prompts[0] == prompts[1]
    assert shop.calls == list(range(6)) * 2
