"""The declarations of an app (agents, tools, models and their options), and the code that validates and loads them."""
