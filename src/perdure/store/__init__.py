"""All SQL. The database is the source of truth for every task and action."""
