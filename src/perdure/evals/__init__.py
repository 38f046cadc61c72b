"""Evaluations: cases, the grades and measures computed from the ledger, and reports. See docs/guides/evals.md."""
