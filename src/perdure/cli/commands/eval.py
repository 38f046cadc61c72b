"""`perdure eval`."""

import asyncio
import time
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from perdure.app.app import build_declared_definition
from perdure.app.loading.loader import load_app
from perdure.cli import event_loop, follow
from perdure.cli.options import Flag, StringList
from perdure.cli.render import eval_report, terminal
from perdure.cli.render.terminal import get_console, print_line
from perdure.cli.servers import connect_or_start_temporal, serve_private_queue
from perdure.client import connection
from perdure.client.client import Client
from perdure.client.pattern_masker import PatternMasker
from perdure.client.views import formatting
from perdure.core.errors import PerdureError
from perdure.core.payloads.jobs import EvaluationInput
from perdure.core.payloads.names import EVALUATION_DIGITS, EVALUATION_PREFIX, PRIVATE_QUEUE_PREFIX
from perdure.core.settings import Settings
from perdure.core.utils.clock import parse_time
from perdure.core.utils.text import compute_digest, format_ui_label, replace_surrogates
from perdure.evals import loading
from perdure.evals.cases import WriteMode
from perdure.evals.evaluation import EvaluationOptions, StoredEvaluation
from perdure.evals.report import EvaluationReport
from perdure.store.database import Database
from perdure.store.listings import ListingStore
from perdure.store.tasks import TaskRecord, TaskStore

ReportPath = Annotated[Path | None, Parameter(allow_leading_hyphen=True)]

MAX_REPEATS = 1000
MAX_CONCURRENCY = 200
_POLL_SECONDS = 0.5
_PROGRESS_LINE_SECONDS = 10  # between lines of progress, where there is no terminal for a bar


def run_evaluation(
    cases: Path | None = None,
    /,
    *,
    app: str | None = None,
    run: StringList = None,
    conversation: Flag = False,
    repeats: int = 1,
    concurrency: int = 4,
    writes: Literal["skip", "ask", "run"] = "skip",
    judge: str | None = None,
    threshold: StringList = None,
    against: str | None = None,
    json: ReportPath = None,
    junit: ReportPath = None,
    html: ReportPath = None,
    save_cases: Path | None = None,
    task_queue: str | None = None,
    resume: str | None = None,
    live: Flag = False,
    agent: str | None = None,
    since: str | None = None,
) -> int:
    """Run cases against an app and grade them. Exits with 3 if a measure misses its threshold.

    Args:
        cases: A YAML or JSON Lines file.
        app: A file or module with agents.
        run: The id of a recorded task or conversation, to make a case of. Repeat it for more.
        conversation: Take the whole conversation that each task of --run is a turn of.
        repeats: How often each case is run.
        concurrency: How many run at once.
        writes: Tools with side effects are skipped, or run once a person approves each call, or run.
        judge: The model that judges by rubrics; by default the agent's own.
        threshold: As in accuracy=80%, p50=5s or p99=off. Repeat it for more.
        against: An earlier evaluation to compare with: its id, or its JSON report.
        json: Write the report to this file as JSON; - is standard output.
        junit: Write it as JUnit XML.
        html: Write it as one page.
        save_cases: Write the cases to this .yaml or .jsonl file, and run nothing.
        task_queue: Leave the work to the workers of this queue.
        resume: The id of an evaluation to pick up, or to report on again.
        live: Report on the live runs that were sampled or given feedback, instead of running cases.
        agent: With --live, only this agent's.
        since: With --live, from this time on; by default 7d.
    """
    if sum(map(bool, (cases or run, resume, live))) != 1:
        raise PerdureError("Give cases, or --resume ID, or --live, as in: perdure eval cases.yaml --app app.py")
    if conversation and not run:
        raise PerdureError("--conversation goes with --run, as in: perdure eval --run TASK_ID --conversation")
    if (agent or since) and not live:
        raise PerdureError("--agent and --since go with --live. A case names its agent in its file, as 'agent: NAME'.")
    if not (cases or run) and ((repeats, concurrency, writes) != (1, 4, "skip") or judge or save_cases or task_queue):
        raise PerdureError("With --resume or --live, only the thresholds, the reports and --against can be given.")
    for name, value, maximum in (("repeats", repeats, MAX_REPEATS), ("concurrency", concurrency, MAX_CONCURRENCY)):
        if not 1 <= value <= maximum:
            raise PerdureError(f"--{name} is a number from 1 to {maximum}, not {value}.")

    report_options = eval_report.ReportOptions(threshold or [], against, {"json": json, "junit": junit, "html": html})
    if live:
        coroutine = _report_live_runs(agent, since or "7d", report_options)
    elif resume:
        coroutine = _resume_evaluation(resume, app, report_options)
    elif not app:
        raise PerdureError("Name the app that the cases are for, with --app.")
    elif save_cases:
        coroutine = _save_cases(cases, run or [], conversation, app, save_cases)
    else:
        run_options = RunOptions(repeats, concurrency, writes, judge, task_queue)
        coroutine = _start_evaluation(cases, run or [], conversation, app, run_options, report_options)
    with terminal.reserve_stdout(report_options.writes_to_stdout):
        return event_loop.run_command(coroutine)


@dataclass(frozen=True)
class RunOptions:
    """The options of `perdure eval` that control how cases run."""

    repeats: int
    concurrency: int
    writes: WriteMode
    judge: str | None
    task_queue: str | None


async def _start_evaluation(
    path: Path | None,
    run_ids: list[str],
    whole_conversation: bool,
    source: str,
    run_options: RunOptions,
    report_options: eval_report.ReportOptions,
) -> int:
    settings = Settings.load()
    app = load_app(source)
    id_suffix = uuid.uuid4().hex[:EVALUATION_DIGITS]
    suite = await loading.load_suite(path, run_ids, app, settings, whole_conversation=whole_conversation)
    await report_options.validate_and_load_baseline(settings, path)
    evaluation_id = EVALUATION_PREFIX + id_suffix
    queue = run_options.task_queue or PRIVATE_QUEUE_PREFIX + id_suffix
    definition = build_declared_definition(app)
    title = replace_surrogates(f"Evaluation of {path.name if path else 'recorded runs'}")
    options = EvaluationOptions(
        len(suite.cases),
        run_options.repeats,
        run_options.writes,
        run_options.judge,
        suite.thresholds | report_options.thresholds,
    )
    evaluation = EvaluationInput(
        case_count=options.cases, repeats=run_options.repeats, concurrency=run_options.concurrency
    )
    async with (
        connect_or_start_temporal(settings) as servers,
        serve_private_queue(servers.client, app, queue, check_models=True) as worker,
        Database.open(settings, retries_outages=True) as database,
    ):
        await TaskStore(database).pin_definition(definition.key, definition.to_payload())
        with connection.translate_errors(evaluation_id):
            workflow_handle = await servers.client.temporal.start_workflow(
                "AgentEvaluation",
                evaluation.to_payload(),
                id=evaluation_id,
                task_queue=queue,
                static_summary=format_ui_label(title),
            )
        key = compute_digest(workflow_handle.first_execution_run_id)
        record = TaskRecord(
            key=key,
            root=key,
            id=evaluation_id,
            root_id=evaluation_id,
            goal=title,
            app=app.source,
            agent=suite.cases[0].agent or "",
            definition=definition.key,
            task_queue=queue,
        )
        stored_evaluation = await StoredEvaluation.create(database, record, options, suite.cases)
        await _follow_evaluation(servers.client, database, stored_evaluation, worker)
        report = await EvaluationReport.from_evaluation(database, stored_evaluation)
    return report_options.write_report(report)


async def _resume_evaluation(evaluation_id: str, source: str | None, report_options: eval_report.ReportOptions) -> int:
    settings = Settings.load()
    await report_options.validate_and_load_baseline(settings)
    async with Database.open_existing(settings) as database:
        stored_evaluation = await StoredEvaluation.load(database, evaluation_id)
        if (record := stored_evaluation.record).status == "running":
            async with (
                connect_or_start_temporal(settings) as servers,
                serve_private_queue(
                    servers.client, source or record.app, record.task_queue, check_models=True
                ) as worker,
            ):
                database.retries_outages = True
                await _follow_evaluation(servers.client, database, stored_evaluation, worker)
        elif record.status != "completed":
            warning = f"{evaluation_id} ended as {record.status}, so the runs that it did not grade count as failed."
            print_line((warning, "yellow"), f" {record.reason or ''}".rstrip(), stderr=True)
        report = await EvaluationReport.from_evaluation(database, stored_evaluation)
    if not report.cases:
        raise PerdureError(
            f"The cases of {evaluation_id} have been deleted, so there is nothing to report. Run them again."
        )
    return report_options.write_report(report)


async def _report_live_runs(agent: str | None, since: str, report_options: eval_report.ReportOptions) -> int:
    settings = Settings.load()
    start_time = parse_time(since)
    await report_options.validate_and_load_baseline(settings)
    async with Database.open_existing(settings) as database:
        report = await EvaluationReport.from_live_runs(database, agent, start_time)
    if not report.cases:
        raise PerdureError(
            f"No live run {f'of {agent!r} ' if agent else ''}has been graded or given feedback since {since}. "
            "Give the agent grading=Grading(…), or look further back with --since."
        )
    return report_options.write_report(report)


async def _save_cases(
    path: Path | None, run_ids: list[str], whole_conversation: bool, source: str, target: Path
) -> int:
    if target.suffix.lower() not in (".yaml", ".yml", ".jsonl") or target.exists():
        raise PerdureError(f"Cannot save the cases as {target}. Name a new file that ends in .yaml or .jsonl.")
    suite = await loading.load_suite(
        path, run_ids, load_app(source), Settings.load(), whole_conversation=whole_conversation
    )
    eval_report.write_output(target, loading.serialize_cases(suite.cases, target))
    return 0


async def _follow_evaluation(
    client: Client, database: Database, stored_evaluation: StoredEvaluation, worker: asyncio.Task[None] | None
) -> None:
    record = stored_evaluation.record
    run_count = stored_evaluation.options.cases * stored_evaluation.options.repeats
    print_line(
        ("Evaluation ", "dim"), record.id, (f"  {formatting.format_count(run_count, 'run')}", "dim"), stderr=True
    )
    if not (worker or await connection.has_worker(client.temporal, record.task_queue)):
        print_line(f"Waiting for a worker on the task queue {record.task_queue}.", stderr=True)
    result_task = asyncio.create_task(follow.await_with_worker(worker, client.task(record.id).result()))
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeElapsedColumn()
    console = get_console(stderr=True)
    printed_wait_keys = set[str]()
    printed_count = 0
    printed_at = time.monotonic()
    try:
        with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
            progress_bar = progress.add_task("", total=run_count)
            while not (await asyncio.wait([result_task], timeout=_POLL_SECONDS))[0]:
                graded_count, failed_count = await stored_evaluation.get_progress()
                progress.update(progress_bar, completed=graded_count, description=f"{failed_count:,} failed")
                if (
                    not console.is_terminal
                    and graded_count > printed_count
                    and time.monotonic() > printed_at + _PROGRESS_LINE_SECONDS
                ):
                    printed_count = graded_count
                    printed_at = time.monotonic()
                    print_line(f"{graded_count:,} of {run_count:,} graded, {failed_count:,} failed", stderr=True)
                if stored_evaluation.options.writes != "skip":
                    await _print_new_waits(database, record, printed_wait_keys)
        result_task.result()
    except asyncio.CancelledError:
        print_line(
            f"\nInterrupted; the evaluation is kept. Pick it up with: perdure eval --resume {record.id}", stderr=True
        )
        print_line(f"Or end it with: perdure cancel {record.id}", stderr=True)
        raise
    finally:
        result_task.cancel()


async def _print_new_waits(database: Database, evaluation: TaskRecord, printed_wait_keys: set[str]) -> None:
    for task_id, key, wait in await ListingStore(database).list_case_waits(evaluation):
        if key not in printed_wait_keys:
            printed_wait_keys.add(key)
            for line in formatting.format_masked_request(
                task_id, wait, await PatternMasker.load(TaskStore(database), [evaluation])
            ):
                print_line(*line, stderr=True)
