"""Renders anydoc's document model as Markdown. anydoc's own renderer is not used, because it empties merged cells."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

import anydoc

from perdure.services.documents import markup
from perdure.services.documents.office.loss_check import LossCheck
from perdure.services.documents.office.pptx import SLIDE_BREAK


class Renderer:
    """Renders blocks, and passes each paragraph to `loss_check`, which may supply its correct text."""

    def __init__(self, loss_check: LossCheck) -> None:
        self.equation_count = 0
        self._loss_check = loss_check

    def render_document(self, document: anydoc.Document) -> str:
        """Render a text document, followed by its footnotes and endnotes."""
        body = self.render_blocks(document.blocks)
        return "\n\n".join([body, *(f"[^{note.id}]: {self.render_blocks(note.blocks)}" for note in document.notes)])

    def render_sheets(self, blocks: Iterable[anydoc.Block]) -> str:
        """Render a workbook, in which each table block is one worksheet."""
        return "\n\n".join(
            markup.format_table(self._render_grid(block.table), is_sheet=True)
            if block.table
            else self._render_block(block)
            for block in blocks
        )

    def render_slides(self, blocks: Iterable[anydoc.Block]) -> str:
        """Render a presentation, with a heading at each `SLIDE_BREAK`."""
        slides: list[list[anydoc.Block]] = [[]]
        for block in blocks:
            if _get_plain_text(block.content or ()) == SLIDE_BREAK:
                slides.append([])
            else:
                slides[-1].append(block)
        texts = map(self.render_blocks, slides)
        return "\n\n".join(f"# Slide {number}\n\n{text}" for number, text in enumerate(texts) if text.strip())

    def render_blocks(self, blocks: Iterable[anydoc.Block]) -> str:
        """Render `blocks`, separated by blank lines."""
        return "\n\n".join(filter(None, map(self._render_block, blocks)))

    def _render_block(self, block: anydoc.Block) -> str:
        if table := block.table:
            if table.kind == "layout":
                cells = (slot.cell for row in table.grid for slot in row)
                return self.render_blocks(child for cell in cells if cell for child in cell.blocks)
            return markup.format_table(self._render_grid(table))
        if block.list:
            return "\n".join(self._render_list_items(block.list))
        if block.kind == "heading":
            return f"{'#' * (block.level or 1)} {' '.join(self._render_paragraph(block.content or []).split())}"
        if block.kind == "math":
            self.equation_count += 1
            return f"$${block.text}$$"
        if block.text:
            return f"````\n{'\n'.join(map(self._correct_line, block.text.split('\n')))}\n````"
        return self.render_blocks(block.blocks or ()) or markup.escape_block_syntax(
            self._render_paragraph(block.content or [])
        )

    def _render_list_items(self, item_list: anydoc.List) -> Iterator[str]:
        for number, item in enumerate(item_list.items, item_list.start):
            marker = "-" if item_list.marker == "bullet" else _format_ordinal(number, item_list.marker)
            yield f"{item.marker_label or marker} {self.render_blocks(item.blocks)}".replace("\n", "\n   ")

    def _render_grid(self, table: anydoc.Table) -> list[markup.Row]:
        grid = table.grid
        cells = [[self._render_cell(slot.cell) for slot in row] for row in grid]
        return [
            [
                cells[slot.origin_row or 0][slot.origin_col or 0] if slot.kind == "covered" else cell
                for slot, cell in zip(slots, row, strict=True)
            ]
            for slots, row in zip(grid, cells, strict=True)
        ]

    def _render_cell(self, cell: anydoc.Cell | None) -> markup.Cell:
        if cell is None:
            return markup.EMPTY_CELL
        texts = []
        for block in cell.blocks:
            inlines = block.content
            texts.append(self._render_paragraph(inlines) if inlines else self._render_block(block))
        return markup.Cell("\n".join(texts), cell.col_span > 1)

    def _render_paragraph(self, inlines: Sequence[anydoc.Inline]) -> str:
        source = self._loss_check.match_paragraph(_get_plain_text(inlines))
        if source is None or source.visible_text is None:
            return self._render_inlines(inlines)
        references = [inline for inline in inlines if inline.kind in ("note_ref", "math")]
        targets = [inline.target.value for inline in inlines if inline.target and inline.target.kind == "external"]
        return source.visible_text + self._render_inlines(references) + "".join(f" <{target}>" for target in targets)

    def _correct_line(self, text: str) -> str:
        source = self._loss_check.match_paragraph(text)
        return text if source is None or source.visible_text is None else source.visible_text

    def _render_inlines(self, inlines: Iterable[anydoc.Inline]) -> str:
        pieces = []
        for is_struck, run in groupby(inlines, lambda inline: bool(inline.style and inline.style.strike)):
            text = "".join(map(self._render_inline, run))
            pieces.append(f"~~{text}~~" if is_struck and text.strip() else text)
        return "".join(pieces)

    def _render_inline(self, inline: anydoc.Inline) -> str:
        match inline.kind:
            case "link" if inline.target and inline.target.kind == "external":
                return f"[{self._render_inlines(inline.content or ())}]({inline.target.value})"
            case "note_ref":
                return f"[^{inline.note_id}]"
            case "line_break":
                return "\n"
            case "checkbox":
                return "[x] " if inline.checked else "[ ] "
            case "math":
                self.equation_count += 1
                return f"${inline.text}$"
        return inline.text or inline.alt or self._render_inlines(inline.content or ())


def _get_plain_text(inlines: Iterable[anydoc.Inline]) -> str:
    return "".join(
        inline.text or "" if inline.kind == "text" else _get_plain_text(inline.content or ()) for inline in inlines
    )


def _format_ordinal(number: int, marker: str) -> str:
    """Format a list item's number in the document's numbering style, which cross-references depend on."""
    if marker.endswith("alpha"):
        label = chr(ord("a") + (number - 1) % 26) * ((number + 25) // 26)
    elif marker.endswith("roman") and 0 < number < 40:
        label = "x" * (number // 10) + ("", "i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix")[number % 10]
    else:
        label = str(number)
    return f"{label.upper() if marker.startswith('upper') else label}."
