"""One scripted model for a whole team: each agent's instructions are its name, which picks its script."""

from collections import defaultdict

from pydantic import BaseModel

from perdure import Agent
from perdure.testing import Raw


def make_agent(name, **fields):
    return Agent(name, instructions=f"You are {name}.", description=f"Does {name} work.", **fields)


class TeamScript:
    """`TeamScript(writer=[reply, …], editor=reply)`. The last reply repeats. `aside` gets structured-output calls."""

    def __init__(self, **scripts):
        self.scripts = {
            name: list(script) if isinstance(script, list) else [script] for name, script in scripts.items()
        }
        self.requests = defaultdict(list)

    def __call__(self, request):
        system_prompt = request.messages[0]["content"]
        name = (
            system_prompt.removeprefix("You are ").partition(".")[0] if request.messages[0]["role"] == "system" else ""
        )
        name = name if system_prompt.startswith("You are ") else "aside"
        self.requests[name].append(request)
        script = self.scripts.get(name, [f"{name} is done"])
        reply = script.pop(0) if len(script) > 1 else script[0]
        return reply(request) if callable(reply) else reply

    def get_goal(self, name, index=0):
        return self.requests[name][index].messages[1]["content"]


UNAUTHORIZED_REPLY = Raw({"error": {"message": "bad key"}}, 401)


class ScoredAnswer(BaseModel):
    answer: str
    confidence: float
