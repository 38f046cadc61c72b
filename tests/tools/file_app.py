"""A tool that handles files in a separate process. The tests load this file by its path."""

from perdure import Agent, File, tool


@tool(effect="read", process=True)
def reverse_file(file: File) -> dict:
    return {"files": [File(f"reversed-{file.name}", data=file.data[::-1])]}


agent = Agent("a", tools=[reverse_file])
