"""Parsing of an MCP server's URL or command, and redaction of the secrets that they contain."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

from perdure.core.errors import DeclarationError

DECLARATION_NAME = "MCP(…)"

_SECRET_NAME = re.compile(r"(?i)auth(?!or(?!i[sz]))|key(?!space|word)|token(?!i[sz])|secret|passw|credential|cookie")
_SECRET_OPTION = re.compile(r"(?i)-.*(key|token|secret|password)")
_AUTHORIZATION_SCHEME = re.compile(r"(?i)(bearer|basic|token) ")
_URL_PASSWORD = re.compile(r"://[^/:@\s]*:([^/\s]+)@")
_MIN_SECRET_CHARS = 6  # redacting "1" or "true" would corrupt every message

_URL_SCHEME = re.compile(r"\s*[\w+]+://")
_HOST_AND_PORT = re.compile(r"[\w.-]+:\d+(/|$)")
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"[ -~]*")

# Words of a command that launch the server, as opposed to naming it.
_LAUNCHER = re.compile(r"python[\d.]*|uvx?|pipx|npx|node|bunx?|deno|docker|podman|run|env|sh|bash|-.*")
_OPTION_WITH_VALUE = re.compile(r"(?!(-[imuy]|-it|--rm|--yes)$)-[^=]+")
_GENERIC_WORDS = {"mcp", "server", "www", "api", "py", "js", "exe"}
_MAX_PREFIX_CHARS = 20


def create_option_error(option: str, reason: str) -> DeclarationError:
    """Return the error for an invalid `option` of `MCP`."""
    return DeclarationError(DECLARATION_NAME, reason, option)


def redact_secrets(text: str, secrets: list[str]) -> str:
    """Replace each of `secrets` in `text` with `[secret]`."""
    for secret in secrets:
        text = text.replace(secret, "[secret]")
    return text


class ServerAddress:
    """The location of an MCP server, and the credentials for it.

    Attributes:
        url: The server's URL, or "" for a command.
        command: The program and its arguments, or an empty list for a URL.
        display_name: The host or the program name, which is safe to show in messages.
        default_prefix: The prefix for the server's tool names, if they need one and none is configured.

    Raises:
        DeclarationError: If `server` is malformed, or an option does not apply to its transport.
    """

    def __init__(
        self,
        server: str | Sequence[str | Path],
        headers: Mapping[str, str],
        env: Mapping[str, str],
        cwd: str | Path | None,
        roots: Sequence[str | Path],
    ) -> None:
        self.headers = {name: value.strip() for name, value in headers.items()}
        self.env = dict(env)
        self.cwd = cwd
        self.roots = [Path(cwd or "", Path(root).expanduser()).resolve() for root in roots]
        self.url = server.strip() if isinstance(server, str) and _URL_SCHEME.match(server) else ""
        self.command: list[str] = []
        # The name and value of everything that could be a secret. Parsing adds query parameters and command options.
        self._named_values = [*self.headers.items(), *self.env.items()]

        try:
            self.display_name, name_words = self._parse_url() if self.url else self._parse_command(server)
        except DeclarationError:
            raise
        except ValueError:
            reason = "server is not a valid URL or command. Check its port and quotes."
            raise create_option_error("server", reason) from None
        specific_words = [word for word in name_words if word.lower() not in _GENERIC_WORDS]
        self.default_prefix = "-".join(specific_words)[:_MAX_PREFIX_CHARS] or "mcp"

    def redact_text(self, text: str) -> str:
        """Redact every header, environment and credential value in `text`, which is an error or a log line."""
        return redact_secrets(text, self.list_secrets(include_all_values=True))

    def list_secrets(self, *, include_all_values: bool) -> list[str]:
        """Return the values to redact, longest first.

        Args:
            include_all_values: Whether to include every value, instead of only those with a name such as `API_KEY`. A
                URL's password is always included.
        """
        secrets = {value for name, value in self._named_values if include_all_values or _SECRET_NAME.search(name)}
        secrets |= {value.partition(" ")[2] for value in secrets if _AUTHORIZATION_SCHEME.match(value)}
        for text in (*dict(self._named_values).values(), *self.command):
            secrets.update(_URL_PASSWORD.findall(text))
        return sorted((secret for secret in secrets if len(secret) >= _MIN_SECRET_CHARS), key=len, reverse=True)

    def _parse_url(self) -> tuple[str, list[str]]:
        """Validate the URL, and return its display name and the words for its default prefix."""
        url_parts = urlsplit(self.url)
        if url_parts.scheme not in ("http", "https") or not url_parts.hostname:
            raise create_option_error("server", "server must be an http:// or https:// URL with a host, or a command.")
        if self.env:
            raise create_option_error("env", "env is for a command. Pass headers to a server that has a URL.")
        for name, value in self.headers.items():
            if not (_HEADER_NAME.fullmatch(name) and _HEADER_VALUE.fullmatch(value)):
                raise create_option_error("headers", f"the header {name!r} must be one line of ASCII text.")

        self._named_values += [*parse_qsl(url_parts.query), ("password", url_parts.password or "")]

        # Some services put the API key in the path, so only the host is ever displayed.
        display_name = f"{url_parts.hostname}:{url_parts.port}" if url_parts.port else url_parts.hostname
        host_labels = [label for label in re.findall(r"[a-z0-9-]+", url_parts.hostname) if not label.isdigit()]
        second_level_domain = host_labels[-2:-1]
        return display_name, second_level_domain or host_labels

    def _parse_command(self, server: str | Sequence[str | Path]) -> tuple[str, list[str]]:
        """Validate the command, and return its display name and the words for its default prefix."""
        words = shlex.split(server, posix=os.name != "nt") if isinstance(server, str) else server
        self.command = [str(word) for word in words]
        if not self.command or not self.command[0]:
            raise create_option_error("server", "server is empty. Pass a URL, or the command that starts the server.")
        if _HOST_AND_PORT.match(self.command[0]):
            raise create_option_error("server", "server looks like an address. Put http:// or https:// before it.")
        if self.headers:
            reason = "headers are for a URL, which starts with https://. Pass env to a command."
            raise create_option_error("headers", reason)

        options, positional_words = _split_command(self.command)
        self._named_values += [(name, value) for name, value in options if _SECRET_OPTION.fullmatch(name)]

        candidate_names = [Path(word).name for word in positional_words] or ["mcp"]
        program = next((name for name in candidate_names if not _LAUNCHER.fullmatch(name)), candidate_names[0])
        program = re.split(r"(?<=.)[@:]", program)[0]  # remove the version or the image tag
        return self.redact_text(program), re.findall(r"[A-Za-z0-9]+", program)


def _split_command(command: list[str]) -> tuple[list[tuple[str, str]], list[str]]:
    """Separate `--name value` and `name=value` pairs, whose values may be secrets, from the other words."""
    options = []
    positional_words = []
    for previous_word, word in pairwise(["", *command]):
        name, separator, value = word.partition("=")
        if value:
            options.append((name, value))
        if _OPTION_WITH_VALUE.fullmatch(previous_word):
            options.append((previous_word, word))
        elif not separator:
            positional_words.append(word)
    return options, positional_words
