"""Span exporters for OTLP collectors, the console and Langfuse. `perdure.worker.telemetry` creates the spans."""
