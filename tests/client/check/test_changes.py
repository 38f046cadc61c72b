import uuid

import pytest

from perdure import Agent, Budget, Model, tool
from perdure.app.app import App, build_declared_definition
from perdure.app.definition import Definition
from perdure.cli import servers
from perdure.client.check.changes import find_advice, find_changes
from perdure.store import deployments


def get_order(order: str): ...
def get_order_with_optional_note(order: str, note: str = ""): ...
def get_order_with_required_note(order: str, note: str): ...


@pytest.mark.parametrize(
    ("old_version", "new_tool", "expected"),
    [
        ("1.0.0", tool(get_order, name="t", version="1.0.1"), []),
        ("1.0.0", tool(get_order_with_optional_note, name="t", version="1.1"), [("minor", None)]),
        ("1.0.0", tool(get_order, name="t", description="New."), [("minor", "1.1.0")]),
        ("1.2.3", tool(get_order_with_required_note, name="t", version="1.3.0"), [("major", "2.0.0")]),
        ("1.0.0", tool(get_order_with_required_note, name="t", version="2.0.0-rc1"), [("major", None)]),
        ("0.1.0", tool(get_order_with_required_note, name="t", version="0.2.0"), [("major", None)]),
        ("1.0.0", tool(get_order, name="t", permission="admin"), [("major", "2.0.0")]),
        ("1.0.0", tool(get_order, formerly=["t"], version="1.1.0"), [("minor", None)]),
        ("1.0.0", tool(get_order), [("major", None), ("minor", None)]),
    ],
)
def test_a_change_has_a_level_and_names_the_version_that_it_needs(old_version, new_tool, expected):
    deployed = build_declared_definition(App([Agent("a", tools=[tool(get_order, name="t", version=old_version)])]))
    changes = find_changes(deployed, App([Agent("a", tools=[new_tool])]))
    assert [(change.level, change.version_fault and change.version_fault.split()[-1]) for change in changes] == expected


def test_descriptions_must_say_when_and_what_arguments_mean():
    def look_up_order(order: str):
        """Look up an order. Use it when asked where a parcel is.

        Args:
            order: Its number.
        """

    advice_items = find_advice(
        App(
            [
                Agent(
                    "a",
                    tools=[
                        look_up_order,
                        tool(look_up_order, name="vague", description="Orders."),
                        get_order_with_required_note,
                    ],
                )
            ]
        )
    )
    assert [(advice.tool, advice.text.split(";")[0]) for advice in advice_items] == [
        ("vague", "its description does not say when to use it"),
        ("get_order_with_required_note", "it has no description"),
        ("get_order_with_required_note", "nothing explains order, note"),
    ]


async def test_a_worker_records_a_deployment_unless_it_is_the_same_or_the_queue_is_private(start_harness, database_url):
    async def deploy_tool(queue, function):
        harness = await start_harness(Agent("a", tools=[function]), "Hi.", database_url=database_url, task_queue=queue)
        await harness.run("Hello.")
        deployment = await deployments.get_last_deployment(harness.plugin.runtime.database, queue)
        await harness.__aexit__()
        return deployment

    queue = uuid.uuid4().hex
    first_deployment, repeated_deployment, changed_deployment = [
        await deploy_tool(queue, function) for function in (get_order, get_order, get_order_with_optional_note)
    ]
    assert repeated_deployment.deployed_at == first_deployment.deployed_at
    assert list(changed_deployment.definition.agents["a"].tools) == ["get_order_with_optional_note"]
    assert changed_deployment.deployed_at > first_deployment.deployed_at
    assert await deploy_tool(servers.PRIVATE_QUEUE_PREFIX + queue, get_order) is None


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, []),
        ({"instructions": "Always refund."}, ["the instructions changed"]),
        ({"instructions": lambda ctx: "Never refund."}, ["the instructions changed"]),
        ({"model": "openai:large"}, ["model was openai:small and is openai:large"]),
        ({"model": Model("openai:small", base_url="https://user:hunter2@example.com")}, ["model changed"]),
        ({"budget": Budget(steps=900)}, ["budget was steps=9 and is steps=900"]),
        ({"model_settings": {"temperature": 1}}, ["model_settings changed"]),
        ({"masking": False}, ["masking changed"]),
        ({"undo_on": ["failed"]}, ["undo_on was [] and is ['failed']"]),
    ],
)
def test_a_change_to_an_option_of_an_agent_is_listed(options, expected):
    deployed_options = {"instructions": "Never refund.", "model": "openai:small", "budget": Budget(steps=9)}
    deployed = build_declared_definition(App([Agent("a", **deployed_options)]))
    stored = Definition.model_validate(deployed.to_payload())
    changes = find_changes(stored, App([Agent("a", **deployed_options | options)]))
    assert [detail for change in changes for detail in change.details] == expected
