"""Whatever users, approvers, operators and deployments do, no guard fails open.

Set TEST_GUARD_SEEDS to run more seeds than the usual few.
"""

import os

import pytest

from perdure.tools.authorization import policies
from tests.guards.machine import GuardMachine
from tests.guards.oracle import GuardViolationError

# For each policy, a seed whose episode needs it. After a change to the machine, find new ones with TEST_GUARD_SEEDS:
# a policy that is missing here is then tried on each seed.
SEED_BY_POLICY = {
    "check_permission": 6,
    "check_other_turns": 19,
    "run_before_tool": 0,
    "check_secret_arguments": 3,
    "check_duplicate_write": 4,
    "check_reworded_write": 2,
    "use_stand_in": 5,
    "check_business_key": 2,
    "check_approved_plan": 20,
    "check_approval_rules": 5,
}
SEED_COUNT = int(os.environ.get("TEST_GUARD_SEEDS", 0))


@pytest.fixture
async def run_episode(deploy_app):
    machines = []

    async def run_seed(seed):
        machines.append(GuardMachine(deploy_app, seed))
        await machines[-1].run_episode()

    yield run_seed
    for machine in machines:
        print(machine.applied_rules)
        await machine.cancel_retries()


@pytest.mark.parametrize("seed", sorted({*SEED_BY_POLICY.values(), *range(SEED_COUNT)}))
async def test_every_effect_is_allowed_and_recorded(run_episode, seed):
    await run_episode(seed)


def list_policy_removals():
    for policy in policies.POLICIES:
        known_seed = SEED_BY_POLICY.get(policy.__name__)
        for seed in range(SEED_COUNT or 1) if known_seed is None else [known_seed]:
            yield pytest.param(policy, seed, id=f"{policy.__name__}-{seed}")


@pytest.mark.parametrize(("policy", "seed"), list(list_policy_removals()))
async def test_the_oracle_fails_without_any_one_policy(run_episode, monkeypatch, policy, seed):
    monkeypatch.setattr(
        policies, "POLICIES", [other_policy for other_policy in policies.POLICIES if other_policy is not policy]
    )
    with pytest.raises(GuardViolationError):
        await run_episode(seed)
