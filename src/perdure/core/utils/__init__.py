"""General utilities that do not depend on agents or tasks."""
