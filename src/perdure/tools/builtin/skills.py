"""The `read_skill` tool, which returns the instructions and files of the skills that a task has pinned."""

import posixpath

from perdure.app.skills import MAIN_FILE, Skill, SkillSet
from perdure.app.tool import AnyTool, Tool, tool
from perdure.core.errors import ToolError
from perdure.core.hooks.context import ToolContext
from perdure.core.prompts import render_prompt
from perdure.core.utils.text import format_nearest_names
from perdure.tools.builtin.base import BuiltinToolDeps, mark_builtin

_MAX_LISTED_FILES = 100


@tool(effect="read")
@mark_builtin
async def read_skill(ctx: ToolContext, name: str, file: str = "") -> str:
    """Read the instructions of a skill. When a skill fits the request, read it first, and then follow it.

    Args:
        name: The skill's name.
        file: One of the skill's files to read instead, by the path that its instructions give.
    """
    deps: BuiltinToolDeps = ctx.deps
    skills: dict[str, Skill] = await deps.runtime.tasks.get_pinned_definition(deps.task.spec.skills or "")
    skill = skills.get(name)
    if skill is None:
        raise ToolError(f"There is no skill {name!r}. The skills are: {format_nearest_names(name, skills)}.")

    path = posixpath.normpath(file or MAIN_FILE)
    if path == MAIN_FILE:
        return _render_instructions(skill)
    if path not in skill["files"]:
        suggestions = format_nearest_names(path, [MAIN_FILE, *skill["files"]])
        raise ToolError(f"The skill {name} has no file {file!r}. Its files: {suggestions}.")

    text = skill["files"][path]
    if text is None:
        raise ToolError(f"{path} is not UTF-8 text, so it cannot be shown.")
    return text


def create_read_skill_tool(skill_set: SkillSet) -> AnyTool:
    """Return a copy of `read_skill` whose description lists the name and description of each skill."""
    skill_lines = [f"- {name}: {skill['description']}" for name, skill in skill_set.skills.items()]
    description = "\n".join([f"{read_skill.description} The skills:", *skill_lines])
    options = read_skill.declared_options.model_copy(update={"description": description})
    return Tool(read_skill.function, options, read_skill.signature)


def _render_instructions(skill: Skill) -> str:
    """Render the skill's instructions and a list of its files, those nearest to its root directory first."""
    paths = sorted(skill["files"], key=lambda path: (path.count("/"), path))
    listed_paths = paths[:_MAX_LISTED_FILES]
    return render_prompt("skill", text=skill["instructions"], files=listed_paths, more=len(paths) - len(listed_paths))
