"""Calls the functions that an app supplies: tools, checks, approval rules and callbacks."""
