"""The Model Context Protocol client, which exposes a server's tools, resources and prompts to an agent."""
