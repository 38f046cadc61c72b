"""A task as people read it, shared by the commands and the web pages."""
