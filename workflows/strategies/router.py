"""Router: choose a route by rules, or by a model if no rule matches. If the model is unsure, take the default route."""

from contextlib import nullcontext
from typing import Any

from pydantic import Field

from perdure.core.payloads.structured_outputs import RouteChoice
from perdure.core.payloads.task import TaskOutcome
from perdure.workflows.engine.engine import Engine
from perdure.workflows.strategies import parallel, react, teams
from perdure.workflows.strategies.teams import adopt_member_result, integrate_results, select_partial_result


class RouterState(parallel.ParallelState):
    """The selected route, the reason for it, and the loop's state if the router answers by itself."""

    route: str | None = None
    reason: str = Field(default="", alias="why")
    react_state: react.ReactState | None = Field(default=None, alias="own")


async def run(ctx: Engine, state: RouterState) -> TaskOutcome:
    """Select a route, and answer with its members or with the router's own model."""
    if not state.reason:
        await _choose_route(ctx, state)
    route = ctx.options["routes"].get(state.route)
    if not route or route["escalate"]:
        return TaskOutcome(status="escalated", reason=state.reason)
    if not route["to"]:
        state.react_state = state.react_state or react.ReactState(
            transcript=state.transcript.branch(final=True).add_prompt("goal")
        )
        return await react.run(ctx, state.react_state)

    await teams.extract_entities(ctx)
    with ctx.reserve_for_answer() if len(route["to"]) > 1 else nullcontext():
        reports = await parallel.fan_out(ctx, state, route["to"], about=state.route or "")
    if all(report.status == "unavailable" for report in reports) and state.route != ctx.options["default"]:
        await _take_route(ctx, state, ctx.options["default"], f"{state.route} is unavailable: {reports[0].reason}")
        return await run(ctx, state)
    if not any(report.status == "completed" for report in reports):
        return await select_partial_result(ctx, state.transcript, reports)
    if len(reports) > 1:
        return await integrate_results(ctx, state.transcript, reports)
    return await adopt_member_result(ctx, state.transcript, reports[0])


async def _choose_route(ctx: Engine, state: RouterState) -> None:
    options = ctx.options
    routes = ctx.options["routes"]
    if options["rules"] and (matched := (await ctx.evaluate(state.transcript, "match", known=list(routes)))[1]):
        return await _take_route(ctx, state, matched, f"A rule chose {matched}.", by="rule")
    descriptions = {name: route["description"] for name, route in routes.items() if route["description"] is not None}
    branch = state.transcript.branch().add_prompt("route", routes=descriptions)
    if not descriptions or not (
        choice := await ctx.request_structured_output(branch, "route", RouteChoice, routes=list(descriptions))
    ):
        return await _take_route(ctx, state, options["default"], "No route was chosen.")
    details = {"by": "model", "guess": choice.route, "confidence": choice.confidence}
    if choice.confidence < options["threshold"]:
        reason = f"The best route, {choice.route}, had a confidence of only {choice.confidence:g}."
        return await _take_route(ctx, state, options["default"], reason, **details)
    return await _take_route(ctx, state, choice.route, f"The model chose {choice.route}.", **details)


async def _take_route(ctx: Engine, state: RouterState, route: str | None, reason: str, **details: Any) -> None:
    state.route = route
    state.reason = reason
    await ctx.record_note(state.transcript, "route", {"route": route, "why": reason, **details})
