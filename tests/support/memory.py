"""A scripted model for agents with memory, and ways to see what they kept."""

from perdure import MemoryStore


class MemoryScript:
    """A model that tells the agent's own calls from those that follow a task."""

    def __init__(self, answer="Noted.", facts=None, compare=None, summary="A summary."):
        self.answer = answer
        self.facts = facts or {}
        self.compare = compare
        self.summary = summary
        self.agent_requests = []
        self.extractions = []
        self.comparisons = []
        self.summaries = []

    def __call__(self, request):
        if "lasting facts" in request.text:
            self.extractions.append(message := request.last.rpartition("Message: ")[2])
            matching_facts = [fact for phrase, facts in self.facts.items() if phrase in message for fact in facts]
            return {"facts": [{"text": text, "importance": importance} for text, importance in matching_facts]}
        if "Old facts:" in request.text:
            self.comparisons.append(request.last)
            return self.compare or {"relation": "unrelated", "old": []}
        if "Summarise this whole conversation" in request.text:
            self.summaries.append(request.last)
            return self.summary
        self.agent_requests.append(request)
        return self.answer(request) if callable(self.answer) else self.answer


async def run_until_settled(harness, goal, **fields):
    """Run a task, and all that follows it."""
    result = await harness.run(goal, **{"user": "ann", **fields})
    assert await harness.settled(result) == {}
    return result


async def list_memories(harness, layer, user="ann", **options):
    async with MemoryStore.open(harness.settings) as store:
        return await store.list(user=user, layers=[layer], **options)
