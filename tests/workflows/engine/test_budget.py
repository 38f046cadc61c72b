from perdure import Budget
from perdure.core.payloads.contract import Usage
from perdure.workflows.engine.budget import BudgetTracker, Share


def test_a_reservation_reduces_the_remaining_budget_until_it_is_released():
    tracker = BudgetTracker(Budget(steps=5, tokens=100), Usage(steps=1, input_tokens=10, output_tokens=5))
    with tracker.reserve(Share(3, 200, None)):
        assert tracker.remaining == Share(1, 0, None)
    assert tracker.remaining == Share(4, 85, None)
