"""Traces and metrics of running tasks. The worker that records an action's completion in the ledger reports it."""
