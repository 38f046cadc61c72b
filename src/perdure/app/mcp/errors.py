"""Errors of MCP requests, classified by whether the request may have had a side effect."""


class McpRequestError(Exception):
    """Base class for failed requests to an MCP server.

    Attributes:
        is_permanent: Whether the cause looks like a configuration error, which a retry will not fix.
    """

    def __init__(self, message: str, *, is_permanent: bool = False) -> None:
        super().__init__(message)
        self.is_permanent = is_permanent


class RequestNotSentError(McpRequestError):
    """The request never reached a tool, so it had no side effect."""


class ServerReportedError(McpRequestError):
    """The server responded that the call failed. MCP does not say whether the side effect had already happened."""


class ResponseLostError(McpRequestError):
    """The server may have executed the request, but no valid response arrived."""
