"""The part of the archived app that requires 0.2.0. The restrictions of app.py apply to it too."""

from perdure import Agent, Approval, Deferred, File, Middleware, ToolContext, sleep, tool
from perdure.testing import call
from tests.releases import app

clerk_agent = app.clerk_agent
team_agent = app.team_agent
planner_agent = app.planner_agent
host_agent = app.host_agent


@tool(name="wire", approval=Approval(role="finance", count=2))
async def send_transfer(ctx: ToolContext, invoice: File) -> Deferred:
    app.record_effect(f"{ctx.task_id} wire {invoice.data.decode()} {ctx.approved_by}")
    return Deferred(ctx.task_id)


class Hide(Middleware):
    def after_tool(self, ctx, call, result):
        return result["shown"] if isinstance(result, dict) and "shown" in result else None


payer_agent = Agent("payer", "Payer.", tools=[send_transfer, sleep], middleware=[Hide()])


def generate_reply(request):
    if "Payer." not in request.messages[0]["content"]:
        return app.generate_reply(request)
    if request.results:
        return request.results[-1]
    return call("sleep", seconds=10**7) if "Sleep" in request.text else call("wire", invoice="invoice.txt")
