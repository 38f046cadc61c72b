"""A placeholder that a model copies is restored exactly or rejected."""

import json
import re

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from perdure import Agent, Masking, tool
from perdure.core.masking import masker as masker_module
from perdure.core.masking.masker import PLACEHOLDER_PATTERN
from perdure.core.masking.placeholders import InvalidPlaceholderError, PlaceholderMasker, restore_placeholders
from perdure.runtime.transcript import render_result, render_result_page
from perdure.store.actions import Action
from perdure.testing import ScriptedModel, call
from tests.core.masking.test_patterns import FILLER, SECRETS
from tests.support.memory import list_memories, run_until_settled

CARD = "4111 1111 1111 1111"
KEY = f"sk-{FILLER}"
PIECES = st.sampled_from(
    [template.format(secret) for _, template, secret in SECRETS]
    + ["cache[key]", "[key]", "[password] ", "[key ~0123456789]", "PT-123456", "\\n", '"', "\\", "\n", " ", "token: "]
)
TEXTS = st.lists(PIECES | st.text(st.characters(codec="utf-8"), max_size=8), max_size=6).map("".join)
VALUES = TEXTS | st.dictionaries(st.sampled_from(["password", "note", "card", "pin"]), TEXTS, min_size=1)
SEEDED = settings(max_examples=300, derandomize=True, deadline=None)


def create_masker():
    return PlaceholderMasker({"patient id": r"PT-\d{6}"}, True, "salt")


def build_action(output):
    return Action(key="k", task="", root="", path="", kind="tool", name="look", output=output)


def restore_or_none(copied, masker, **options):
    try:
        return restore_placeholders(copied, masker.unsaved_secrets, **{"allow_certain": True, **options})
    except InvalidPlaceholderError:
        return None


@SEEDED
@given(VALUES)
def test_a_copy_of_a_goal_or_a_result_arrives_byte_for_byte_or_is_refused(value):
    masker = create_masker()
    masked = (
        masker.mask_text(value)
        if isinstance(value, str)
        else json.loads(render_result(build_action(value), 10**6, masker).text)
    )
    restored = restore_or_none(masked, masker)
    assert restored == value or (restored is None and "[" in json.dumps(value))
    assert restore_or_none(masked, masker, allow_certain=False) == (
        None if any(secret.is_certain for secret in masker.unsaved_secrets.values()) else restored
    )


@SEEDED
@given(TEXTS, st.data())
def test_a_copied_substring_is_restored_exactly_or_rejected(text, data):
    masker = create_masker()
    words = re.split(r"(?<= )", masker.mask_text(text))
    start = data.draw(st.integers(0, len(words) - 1))
    copied = "".join(words[start : data.draw(st.integers(start + 1, len(words)))])
    assume(copied not in ("number ", "id "))  # the middle of a placeholder, which no rule could tell from a word
    restored = restore_or_none(copied, masker)
    assert restored is None or restored in text


@SEEDED
@given(TEXTS, st.integers(1, 40))
def test_concatenated_pages_equal_the_masked_text(text, limit):
    masker = create_masker()
    offset = 0
    pages = []
    while offset < len(text):
        masked, _, footer = render_result_page(build_action(text), offset, limit, masker).rpartition("\n")
        pages.append(masked)
        offset = int(re.search(r"to (\d+) of", footer)[1])
    assert "".join(pages) == masker.mask_text(text)


def test_a_secret_in_a_clipped_json_result_is_restored_without_its_escapes():
    masker = PlaceholderMasker({"mrn": r"^M\d{6}$"}, True, "salt")
    masked = render_result(
        build_action([{"password": "a\\b\tc", "note": "x\nM123456", "mrn": "M654321"}] * 100), 200, masker
    ).text
    assert {secret.value for secret in masker.unsaved_secrets.values()} == {
        "a\\b\tc",
        "M123456",
        "M654321",
    }
    assert "M6" not in masked


def test_only_what_is_shown_of_a_huge_result_is_searched(monkeypatch):
    searched_lengths = []
    find_secrets = masker_module.find_secrets
    monkeypatch.setattr(
        masker_module, "find_secrets", lambda text: searched_lengths.append(len(text)) or find_secrets(text)
    )
    masked = render_result(build_action(f"7,{CARD},x\n" * 700_000), 20_000, create_masker()).text
    assert "4111" not in masked
    assert sum(searched_lengths) < 50_000


def echo_to_send_tool(request):
    """Call the `send` tool with the text after the last `Send: `."""
    if request.messages[-1]["role"] == "tool":
        return request.last
    return call("send", text=request.text.rpartition("Send: ")[2].partition("\n")[0])


def create_send_tool(sent_texts, **options):
    return tool(lambda text: sent_texts.append(text) or f"Sent {text.split()[-1]}", name="send", **options)


async def test_an_uncertain_secret_is_restored_for_the_tool_and_approver_only(start_harness, database_url):
    sent_texts = []
    pending_arguments = []
    agent = Agent(
        "a",
        tools=[create_send_tool(sent_texts, approval=True)],
        on_pending=lambda pending: pending_arguments.append(pending.arguments),
    )
    harness = await start_harness(agent, echo_to_send_tool, database_url=database_url)
    task = await harness.start("Send: the wifi password is hunter22")
    async for event in task.events():
        if event.pending:
            assert event.pending.arguments == {"text": "the wifi password is hunter22"}
            await task.respond(event.pending.id, "approve")
    assert sent_texts == ["the wifi password is hunter22"]
    assert not any("hunter22" in json.dumps(request.body) for request in harness.model.requests)
    history = await harness.client.temporal.get_workflow_handle(task.id).fetch_history()
    outcomes = [event.activity_task_completed_event_attributes.result.SerializeToString() for event in history.events]
    assert not any(b"hunter22" in result for result in outcomes)


@pytest.mark.parametrize("secret", [f"my card {CARD}", KEY])
@pytest.mark.parametrize("takes_secrets", [False, True])
async def test_a_certain_secret_goes_only_to_a_tool_that_takes_secrets(start_harness, secret, takes_secrets):
    sent_texts = []
    harness = await start_harness(
        Agent("a", tools=[create_send_tool(sent_texts, secrets=takes_secrets)]), echo_to_send_tool
    )
    answer = (await harness.run(f"Send: {secret}")).answer
    assert sent_texts == ([secret] if takes_secrets else [])
    assert ("take secrets" in answer) != takes_secrets


async def test_placeholders_are_distinct_and_hold_for_one_conversation_on_any_worker(start_harness, tmp_path):
    sent_texts = []
    shared_settings = {"database_url": f"sqlite:///{tmp_path}/shared.db"}
    agent = Agent("a", tools=[create_send_tool(sent_texts, secrets=True)], masking=Masking({"patient": r"PT-\d+"}))
    first_harness = await start_harness(agent, lambda request: "Noted.", **shared_settings)
    await first_harness.run("PT-1 and PT-2, and PT-1 again.", user="ann", conversation="c")
    first_placeholder, second_placeholder, repeated_placeholder = (
        match[0] for match in PLACEHOLDER_PATTERN.finditer(first_harness.model.requests[0].last)
    )
    assert first_placeholder == repeated_placeholder != second_placeholder
    second_harness = await start_harness(agent, echo_to_send_tool, **shared_settings)
    await second_harness.run(f"Send: {second_placeholder}", user="ann", conversation="c")
    assert sent_texts == ["PT-2"]
    assert second_harness.model.requests[0].messages[0] == first_harness.model.requests[0].messages[0]
    for text, user in (
        (second_placeholder, "bob"),
        ("[key ~0123456789]", "ann"),
        ("[card number]", "ann"),
        (second_placeholder[1:-1], "ann"),
    ):
        assert "masked_value" in (await second_harness.run(f"Send: {text}", user=user, conversation="c")).answer
    await second_harness.run("Send: return cache[key]", user="ann", conversation="c")
    assert sent_texts == ["PT-2", "return cache[key]"]
    await second_harness.client.forget("ann")
    assert b"PT-2" not in b"".join(path.read_bytes() for path in tmp_path.glob("shared.db*"))


async def test_a_member_and_a_plan_get_the_real_value_too(start_harness):
    sent_texts = []

    def respond(request):
        if request.purpose != "plan":
            return echo_to_send_tool(request) if request.tools else "Done."
        arguments = {"text": PLACEHOLDER_PATTERN.search(request.text)[0]}
        steps = [{"id": "a", "task": "Send.", "tool": "send", "arguments": arguments}]
        return {"steps": [*steps, {"id": "b", "task": f"Send: {arguments['text']}", "member": "m", "after": ["a"]}]}

    send_tool = create_send_tool(sent_texts, secrets=True, repeatable=True)
    harness = await start_harness(
        Agent("a", strategy="plan", tools=[send_tool], members=[Agent("m", tools=[send_tool])]), respond
    )
    await harness.run("My password is hunter22")
    assert sent_texts == ["hunter22"] * 2
    assert not any("hunter22" in request.text for request in harness.model.requests)


async def test_a_typed_output_gets_the_real_value_but_never_a_certain_secret(start_harness):
    class Form(BaseModel):
        value: str = Field(pattern=r"^\d{3}-")

    def respond(request):
        certain, uncertain = (message[0] for message in PLACEHOLDER_PATTERN.finditer(request.messages[1]["content"]))
        return {"value": uncertain if "take secrets" in request.last else certain}

    harness = await start_harness(Agent("a", output=Form), respond)
    assert (await harness.run(f"Key {KEY}, number 536-22-8745.")).output == {"value": "536-22-8745"}


async def test_a_memory_contains_no_restorable_placeholder(start_harness):
    sent_texts = []

    def extract_facts(request):
        return {"facts": [{"text": f"The user's wifi password is {placeholder}", "importance": 8}]}

    def respond(request):
        nonlocal placeholder
        placeholder = placeholder or PLACEHOLDER_PATTERN.search(request.text)[0]
        if "Send it" in request.last:
            return call("send", text=re.search(r"password is (\[.*?\])", request.text)[1])
        return request.last if request.results else "Noted."

    placeholder = None
    harness = await start_harness(
        Agent("a", tools=[create_send_tool(sent_texts)], memory=True),
        model=ScriptedModel(respond, remember=extract_facts),
    )
    await run_until_settled(harness, "My wifi password is hunter22")
    assert [memory.text for memory in await list_memories(harness, "semantic")] == [
        "The user's wifi password is [password]"
    ]
    assert "masked_value" in (await harness.run("Send it, my wifi secret.", user="ann")).answer
    assert not sent_texts


@pytest.mark.parametrize("takes_secrets", [False, True])
async def test_a_plans_reference_hands_a_certain_secret_only_to_a_tool_that_takes_secrets(start_harness, takes_secrets):
    sent_texts = []
    vault_tool = tool(lambda: {"key": KEY}, name="vault", effect="read")
    steps = [
        {"id": "a", "task": "Get it.", "tool": "vault"},
        {"id": "b", "task": "Send it.", "tool": "send", "arguments": {"text": "$a.key"}},
    ]
    agent = Agent("a", strategy="plan", tools=[vault_tool, create_send_tool(sent_texts, secrets=takes_secrets)])
    await (await start_harness(agent, lambda request: {"steps": steps} if request.purpose == "plan" else "Done.")).run(
        "Go."
    )
    assert sent_texts == ([KEY] if takes_secrets else [])
