"""Live display of streamed model output, below the completed steps."""

from rich.console import Console
from rich.text import Text

from perdure.cli.render.terminal import TextSpan
from perdure.client.events import LedgerChange
from perdure.core.masking.previews import redact_secrets
from perdure.core.utils.text import escape_control_codes

_MAX_VISIBLE_CALLS = 4
_MAX_LINES_PER_CALL = 4


class StreamingText:
    """A live region with the partial replies of running model calls. Inactive unless `console` is a terminal."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._status = console.status("working") if console.is_terminal else None
        self._calls: dict[str, tuple[TextSpan, str]] = {}

    def __enter__(self) -> None:
        self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        """Show the live region."""
        if self._status:
            self._status.start()

    def stop(self) -> None:
        """Hide the live region."""
        if self._status:
            self._status.stop()

    def update(self, change: LedgerChange, speaker: TextSpan) -> None:
        """Append the text in `change` to its call, or remove a call that has ended or been reset."""
        if not self._status:
            return
        if change.action or change.reset:
            self._calls.pop(change.key, None)
        else:
            self._calls[change.key] = speaker, self._calls.get(change.key, ("", ""))[1] + change.text
        max_chars = _MAX_LINES_PER_CALL * max(20, self._console.width - 20)
        lines = [
            Text.assemble(
                speaker_label,
                escape_control_codes(" ".join(redact_secrets(text[-4 * max_chars :]).split()))[-max_chars:],
            )
            for speaker_label, text in list(self._calls.values())[:_MAX_VISIBLE_CALLS]
        ]
        self._status.update(Text("\n").join(lines) if lines else "working")
