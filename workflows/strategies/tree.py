"""Tree of Thoughts (Yao et al. 2023): propose, score, prune, go deeper, and back up from a dead end."""

from pydantic import Field

from perdure.core.payloads.base import PayloadModel
from perdure.core.payloads.structured_outputs import Rating
from perdure.core.payloads.task import TaskOutcome, describe_exhausted_limit
from perdure.core.utils.text import make_preview
from perdure.workflows.engine.budget import BudgetExhaustedError
from perdure.workflows.engine.dependencies import run_by_dependencies
from perdure.workflows.engine.engine import Engine
from perdure.workflows.engine.state import TranscriptState
from perdure.workflows.strategies import react

_MAX_DISPLAYED_NODES = 60


class ThoughtNode(PayloadModel):
    """A node of the search tree. Its `id` is its dotted path from the root."""

    id: str = ""
    thoughts: list[str] = Field(default_factory=list)  # the keys of the thoughts from the root down to this node
    score: float = 0
    solved: bool = False
    proposal_state: react.ReactState | None = Field(default=None, alias="proposing")


class TreeState(PayloadModel):
    """The search frontier, the level in progress, and the best node so far."""

    transcript: TranscriptState = Field(default_factory=TranscriptState, alias="thread")
    # The nodes that may still be expanded, the next one first. The deepest go first, so this holds at most a few nodes
    # for each level.
    frontier: list[ThoughtNode] = Field(default_factory=lambda: [ThoughtNode()])
    # `expanding` has the children that are being proposed and scored, and `expanded_ids` the ids of the finished ones.
    # `thought_previews` has each one's parent id, followed by the start of its thought.
    expanding: list[ThoughtNode] = Field(default_factory=list, alias="growing")
    expanded_ids: list[str] = Field(default_factory=list, alias="grown")
    thought_previews: list[str] = Field(default_factory=list, alias="said")
    best: ThoughtNode = Field(default_factory=ThoughtNode)
    reason: str | None = None
    answer_state: react.ReactState | None = Field(default=None, alias="answering")


async def run(ctx: Engine, state: TreeState) -> TaskOutcome:
    """Search until a node is a solution or the frontier is empty, then answer from the best node."""
    if not state.answer_state:
        try:
            with ctx.reserve_for_answer():
                while not state.best.solved and (state.expanding or state.frontier):
                    state.expanding = state.expanding or _create_children(ctx, state)
                    await _expand_nodes(ctx, state)
                    _prune_frontier(ctx, state)
            state.reason = None if state.best.solved else "Every branch was pruned, or ended without a solution."
        except BudgetExhaustedError as limit:
            state.reason = None if state.best.solved else describe_exhausted_limit(limit.name)
        await _prepare_final_answer(ctx, state)
    assert state.answer_state
    outcome = await react.run(ctx, state.answer_state)
    return TaskOutcome(status="exhausted", reason=state.reason, answer=outcome.answer) if state.reason else outcome


def _create_children(ctx: Engine, state: TreeState) -> list[ThoughtNode]:
    """Take the best nodes of the deepest level out of the frontier, and make their children."""
    level = [node for node in state.frontier if len(node.thoughts) == len(state.frontier[0].thoughts)]
    parents = level[: ctx.options["beam"]]
    count = ctx.options["branches"]
    del state.frontier[: len(parents)]
    children = []
    for parent in parents:
        is_last_level = len(parent.thoughts) + 1 == ctx.options["depth"]
        for number in range(1, count + 1):
            name = f"{parent.id}.{number}".lstrip(".")
            transcript = state.transcript.branch(f"t{name}-", tools="read")
            transcript.add_prompt(
                "propose", {"thoughts": parent.thoughts}, number=number, count=count, last=is_last_level
            )
            children.append(
                ThoughtNode(id=name, thoughts=parent.thoughts, proposal_state=react.ReactState(transcript=transcript))
            )
    return children


async def _expand_nodes(ctx: Engine, state: TreeState) -> None:
    nodes = {node.id: node for node in state.expanding}
    limits = list[str]()

    async def expand_node(name: str) -> None:
        try:
            if ctx.is_near_deadline:
                raise BudgetExhaustedError("seconds")
            await _propose_and_score(ctx, state, nodes[name])
        except BudgetExhaustedError as limit:  # the other nodes' calls are paid for, so let them finish
            limits.append(limit.name)
        state.expanded_ids.append(name)

    await run_by_dependencies(
        ctx, dict.fromkeys(nodes, ()), state.expanded_ids, expand_node, ctx.options["concurrency"]
    )
    state.best = max([state.best, *state.expanding], key=lambda node: (node.solved, node.score, len(node.thoughts)))
    if limits:
        raise BudgetExhaustedError(limits[0])


async def _propose_and_score(ctx: Engine, state: TreeState, node: ThoughtNode) -> None:
    assert node.proposal_state
    proposal = node.proposal_state
    transcript = node.proposal_state.transcript
    outcome = await react.run(ctx, proposal)
    node.proposal_state = None
    if outcome.exhausted_limit:
        raise BudgetExhaustedError(outcome.exhausted_limit)
    # A thought that repeats a sibling's is not scored. Only the start of a long thought is known here, so a thought
    # that was cut never counts as a repeat.
    preview_key = f"{node.id.rpartition('.')[0]} {proposal.reply_preview}"
    if outcome.status != "completed" or not outcome.answer:
        return
    is_duplicate = preview_key in state.thought_previews and not proposal.is_preview_truncated
    if not is_duplicate:
        state.thought_previews.append(preview_key)
    if await ctx.record_branch_decision(transcript, "skip a duplicate thought", is_duplicate):
        return
    node.thoughts = [*node.thoughts, outcome.answer]
    if ctx.options["score"]:
        _, node.score = await ctx.evaluate(transcript, "rate", {"thoughts": node.thoughts})
        node.solved = node.score == 1
    elif rating := await ctx.request_structured_output(
        transcript.branch().add_prompt("rate", {"thoughts": node.thoughts}), "score", Rating
    ):
        node.score = rating.score
        node.solved = rating.solved and rating.score >= ctx.options["prune"]
    node.solved |= len(node.thoughts) == ctx.options["depth"] and node.score >= ctx.options["accept"]
    status = "solved" if node.solved else "open" if _is_expandable(ctx, node) else "pruned"
    plan_entry = {
        "id": node.id,
        "task": make_preview(proposal.reply_preview, 120),
        "status": status,
        "score": node.score,
    }
    ctx.task.plan = [*ctx.task.plan, plan_entry][-_MAX_DISPLAYED_NODES:]


def _prune_frontier(ctx: Engine, state: TreeState) -> None:
    expandable_nodes = [node for node in state.expanding if _is_expandable(ctx, node)]
    state.frontier = sorted([*expandable_nodes, *state.frontier], key=lambda node: (-len(node.thoughts), -node.score))
    state.expanding = []
    state.expanded_ids = []
    state.thought_previews = []


def _is_expandable(ctx: Engine, node: ThoughtNode) -> bool:
    return bool(node.score > 0 and node.score >= ctx.options["prune"] and len(node.thoughts) < ctx.options["depth"])


async def _prepare_final_answer(ctx: Engine, state: TreeState) -> None:
    """Set up the transcript that answers from the best node. It gets tools only if that node is a solution."""
    best = state.best
    for entry in ctx.task.plan:
        if best.solved and f"{best.id}.".startswith(f"{entry['id']}."):
            entry["status"] = "chosen"
    await ctx.record_note(state.transcript, "plan", sorted(ctx.task.plan, key=lambda entry: entry["id"]))
    transcript = state.transcript.branch(tools="all" if best.solved else "none", final=True)
    state.answer_state = react.ReactState(
        transcript=transcript.add_prompt("chosen", {"thoughts": best.thoughts}, solved=best.solved)
    )
    state.frontier = []
    state.expanding = []
