"""Creates the export pipeline of each trace destination, and flushes it at shutdown."""

import asyncio
import sys
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import SpanLimits, SpanProcessor
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter, SpanExporter

from perdure.core.logging import log_notice
from perdure.core.utils.concurrency import run_in_daemon_thread
from perdure.services.telemetry.destinations import LangfuseConfig
from perdure.services.telemetry.langfuse import LangfuseProcessor

FLUSH_TIMEOUT_SECONDS = 5
_DEFAULT_MAX_TEXT_CHARS = 8000


@dataclass(frozen=True)
class ExportPipeline:
    """The queue and the exporter of one destination.

    Attributes:
        processor: Queues finished spans, and exports them from a background thread.
        max_text_chars: The length at which each text is truncated. With 0, the destination receives no content.
        get_rate_limit_deadline: Returns the `time.monotonic()` value at which the destination's rate limit ends.
    """

    processor: SpanProcessor
    max_text_chars: int
    get_rate_limit_deadline: Callable[[], float] = lambda: 0

    async def flush_and_close(self) -> None:
        """Export the queued spans within `FLUSH_TIMEOUT_SECONDS`, which is extended once for a known rate limit."""
        shutdown = asyncio.ensure_future(run_in_daemon_thread(self.processor.shutdown))
        await asyncio.wait([shutdown], timeout=FLUSH_TIMEOUT_SECONDS)

        extra_seconds = self.get_rate_limit_deadline() + FLUSH_TIMEOUT_SECONDS - time.monotonic()
        if not shutdown.done() and extra_seconds > 0:
            log_notice(
                "waiting to send the last spans and scores",
                error=f"the rate limit allows it within {extra_seconds:.0f} s",
            )
            await asyncio.wait([shutdown], timeout=extra_seconds)

        if shutdown.cancel():
            log_notice("the last spans could not be sent in time", error="the backend did not accept them")
        else:
            shutdown.result()


def create_pipelines(
    exporter_names: Collection[str], langfuse_config: LangfuseConfig | None, *, include_content: bool | None
) -> list[ExportPipeline]:
    """Return one pipeline for each destination.

    Args:
        exporter_names: Any of `otlp` and `console`.
        langfuse_config: The Langfuse project, if there is one.
        include_content: Whether spans contain prompts and results. With None, only those for Langfuse do, because an
            OTLP endpoint is often configured for other programs.
    """
    max_text_chars = SpanLimits().max_span_attribute_length or _DEFAULT_MAX_TEXT_CHARS
    exporters: list[SpanExporter] = []
    if "console" in exporter_names:
        exporters.append(ConsoleSpanExporter(out=sys.stderr))
    if "otlp" in exporter_names:
        exporters.append(OTLPSpanExporter())
    pipelines = [
        ExportPipeline(BatchSpanProcessor(exporter), max_text_chars if include_content else 0) for exporter in exporters
    ]

    if langfuse_config:
        processor = LangfuseProcessor(langfuse_config)
        langfuse_text_chars = 0 if include_content is False else max_text_chars
        pipelines.append(ExportPipeline(processor, langfuse_text_chars, processor.get_rate_limit_deadline))
    return pipelines
