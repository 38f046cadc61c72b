"""The `perdure` command."""

import gc
import os
import sys

from cyclopts import App, Group

from perdure.cli.render import terminal
from perdure.core.errors import PerdureError

# The commands, by their heading in `--help`. Each name maps to FILE:FUNCTION in `commands/`, and to a summary.
# A command's file is imported only when that command runs, which keeps `--help` quick.
COMMANDS = {
    "Run": {
        "run": ("run:run_task", "Run one task and show it live, starting whatever is missing."),
        "dev": (
            "run:run_dev_stack",
            "Serve an app with Temporal, its Web UI, a database and the HTTP API, until Ctrl-C.",
        ),
        "worker": (
            "run:run_app_worker",
            "Serve an app on a Temporal server that is already running. SIGTERM drains it.",
        ),
        "serve": ("serve:serve_api", "Serve the HTTP API and its pages for an app's public agents."),
        "chat": ("chat:run_chat", "Talk with an agent, a task a line, starting whatever is missing. Ctrl-D ends it."),
        "publish": ("publish:publish_event", "Start a task for each agent that subscribes to a topic."),
    },
    "Read": {
        "runs": ("runs:list_runs", "List tasks, newest first."),
        "show": ("show:show_task", "Show every step of a task, or every turn of a conversation."),
        "pending": ("pending:list_pending", "List what tasks wait for, oldest first."),
        "usage": ("usage:show_usage", "Add up the tokens and cost of model and embedding calls."),
        "audit": (
            "runs:list_tool_calls",
            "List tool calls: for whom, with which arguments, approved by whom, and how each ended.",
        ),
    },
    "Operate": {
        "watch": ("control:watch_task", "Follow a task until it ends."),
        "respond": ("control:respond_to_task", "Decide something that a task waits for."),
        "complete": ("control:complete_deferred_call", "Give the outcome of a deferred call, by its reference."),
        "steer": ("control:steer_task", "Say something to a running task."),
        "cancel": ("control:cancel_task", "Cancel a task, or one of its running tool calls."),
        "retry": ("control:retry_call", "Make a failed tool call again."),
        "undo": ("control:undo_task", "Take back the side effects of a task that has ended, newest first."),
        "fork": ("fork:fork_task", "Run a task again from one of its steps."),
        "feedback": ("control:record_feedback", "Record what a person thought of a task's answer."),
        "quota": ("usage:manage_quotas", "List quotas with what has been spent of each, or set or remove one."),
        "agents": ("agents:manage_agents", "List the deployed agents, or enable or disable one."),
    },
    "Deploy": {
        "check": (
            "check:check_deployment",
            "Compare an app with its last deployment, and list the tasks in flight that it would break.",
        ),
        "migrate": (
            "migrate:migrate_database",
            "Bring the database to this release's schema, once the old workers have stopped.",
        ),
    },
    "Remember": {
        "memory": ("memory:memory", "List, search, add, correct, restore, delete, export and reindex memories."),
        "knowledge": ("knowledge:knowledge", "Load documents for agents to search and cite."),
        "lessons": ("lessons:lessons", "List, delete and distil what agents have learned."),
        "forget": ("forget:forget_user", "Remove all that is kept of a user."),
    },
    "Grade": {
        "eval": ("eval:run_evaluation", "Run cases against an app and grade them."),
    },
    "Protect": {
        "token": ("serve:create_token", "Print a token for the HTTP API, or a link that signs someone in."),
        "revoke": ("serve:revoke_tokens", "Revoke every token, link and session that a user has."),
        "keys": ("keys:keys", "Make encryption keys, and move stored content to the newest."),
        "codec": ("codec:serve_codec", "Decrypt payloads for Temporal's Web UI and CLI."),
        "prune": ("prune:prune_tasks", "Remove the tasks that are past the retention period."),
    },
}


def create_cli(selected_command: str | None = None) -> App:
    """Build the CLI. `selected_command` gets no summary, which would replace its docstring in `--help`."""
    description = "Run AI agents as Temporal workflows."
    app = App(name="perdure", help=description, help_format="plaintext", result_action="return_value")
    for group_index, (heading, commands) in enumerate(COMMANDS.items()):
        group = Group(heading, sort_key=group_index)
        for name, (import_path, summary) in commands.items():
            app.command(
                f"perdure.cli.commands.{import_path}",
                name=name,
                help=None if name == selected_command else summary,
                group=group,
            )
    return app


def main(arguments: list[str] | None = None) -> None:
    """Run the command in `arguments` (default: `sys.argv`), and exit with its exit code."""
    gc.set_threshold(100_000)  # at the default, the collector takes a quarter of the time spent on imports
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        exit_code = create_cli(next(iter(arguments), None))(arguments)
        sys.stdout.flush()
    except PerdureError as error:
        terminal.print_error(str(error))
        exit_code = 1
    except KeyboardInterrupt:
        exit_code = 130
    except BrokenPipeError:  # as in `perdure runs | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        exit_code = 141
    sys.exit(exit_code)
