"""Rows of cells under a header, as CSV files and spreadsheets hold them."""

import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from .._core.messages import InputError, counted, log
from .columns import MAX_COLUMNS, ColumnError, Record, Wanted, listed, plain
from .files import Origin

HEAD_ROWS = 30  # the header is looked for among these

#: A row's line and its cells. A table's "head" is the first of them that are not blank.
Cells: TypeAlias = tuple[int, list[str]]


class Header(NamedTuple):
    line: int  # the rows start after it
    separator: str
    names: list[str]
    above: Sequence[Cells]  # the rest of the head
    below: Sequence[Cells]
    width: int  # with the empty cells at its end


def trimmed(cells: Sequence[str]) -> list[str]:
    """Without the empty ones that a spreadsheet leaves at the end."""
    filled = max((i for i, cell in enumerate(cells, 1) if cell), default=0)
    return list(cells[: max(filled, 2)])


def find_header(origin: Origin, heads: Mapping[str, Sequence[Cells]], wanted: Wanted) -> Header:
    """The first line that reads as a header. `heads` has the head under each separator, likeliest first."""
    separator, head = next(iter(heads.items()))
    if not head:
        raise InputError(f"{origin.name} is empty")
    if wanted.reading.header:
        return Header(head[0][0] - 1, separator, listed(wanted.reading.header), [], head, 0)

    def rank(header: Header) -> tuple[int, int]:
        return wanted.recognised(header.names), len(header.names)

    def names_the_text(header: Header) -> bool:
        return plain(wanted.reading.text or "text") in (plain(name[:1000]) for name in header.names)

    def reading(separator: str, i: int) -> Header:
        (line, cells), *below = heads[separator][i:]
        return Header(line, separator, trimmed(cells), heads[separator][:i], below, len(cells))

    readings = [max((reading(separator, i) for separator in heads), key=rank) for i in range(len(head))]
    header = next((each for each in readings if rank(each)[0]), readings[0])
    if sum(map(bool, header.names)) == 1 and (wanted.schema.labelled or not names_the_text(header)):
        # Perhaps only a title, such as "Review".
        wider = (each for each in readings if len(each.names) > 1)
        header = next((each for each in wider if rank(each)[0] > 1 or names_the_text(each)), header)
    above = readings[: len(header.above)]
    if rank(header)[0] == 1 and any(len(other.names) == len(header.names) > 1 for other in above):
        return readings[0]  # a row of data that happens to hold such a word
    return header


def grid_records(origin: Origin, header: Header, rows: Iterable[Cells], wanted: Wanted) -> Iterator[Record]:
    """The `rows` under the header, but for blank ones, which have no cells, and repeats of the header."""
    names, corrects = header.names, not wanted.reading.first_rules
    try:
        positions = list(wanted.locate(names).values())
    except ColumnError as error:
        advice = "" if wanted.recognised(names) else ". If there is no header, pass --header"
        raise origin.error(max(header.line, 1), f"{error}{advice}") from None
    _pass_over_titles(origin, header, positions)
    if corrects and not wanted.reading.header:
        doubt_header(origin, header, positions[0], wanted)
        _doubt_marks(origin, header, positions)
    # Some programs end every row with a separator.
    usual = max(len(names), header.width, min((len(cells) for _, cells in header.below), default=0))
    keys, blank, gap = list(map(plain, names)), 0, 0
    whole = [cells for _, cells in header.below if len(cells) == usual]
    filled = [i for i, key in enumerate(keys) if key in wanted.known and all(cells[i] for cells in whole)]
    last = max(positions + filled)  # of the texts and labels, whether or not they are read
    words, needed = wanted.known | set(keys), {keys[position] for position in positions}
    longest = max(map(len, names)) + 16  # longer cells are no names, and most texts are longer

    @functools.lru_cache(1024)
    def is_name(cell: str) -> bool:
        return len(cell) < longest and plain(cell) in words

    for line, cells in rows:
        if not cells:
            gap += 1
            continue
        is_first = line == header.line + 1 and not wanted.reading.header
        if corrects and len(keys) > 1 and _is_decoration(cells, is_first):
            origin.warn(line, f"passed over {max(cells)!r:.40}, which is no row of data")
            continue
        blank, gap = blank + gap, 0
        if len(keys) > 1 and (is_name(cells[0][:longest]) or is_name(cells[-1][:longest]) or len(cells) == 1):
            found = [plain(cell[:1000]) for cell in trimmed(cells)]
            if found == keys:
                origin.warn(line, "passed over a repeat of the header")
                continue
            if corrects and needed.issubset(found) and (len(needed) > 1 or sorted(found) == sorted(keys)):
                origin.warn(line, "this is a second header, so the rows below it are read by its names")
                names, keys, usual = trimmed(cells), found, len(cells)
                last = max(map(keys.index, needed))
                continue
            if wanted.recognised(cells) > 1 or words.issuperset(found) or found == ["".join(keys)]:
                note = "this looks like a second header, but is read as a row; remove it if it is one"
                origin.warn(line, note)
        # A separator in a text pushes the later cells along, which an empty last cell would hide.
        pushed = corrects and len(cells) > usual and any(cells[last + len(cells) - usual :])
        if pushed or any(cells[len(names) :]):
            advice = f"put quotes around a text that holds {header.separator!r}"
            cause = f"{len(cells)} cells under a header of {len(names)}"
            raise origin.error(line, f"{cause}; {advice if header.separator else 'name them all'}")
        yield line, names, cells
    if blank and not wanted.schema.labelled:  # results no longer line up with the file's rows
        log.warning(f"{origin.name}: passed over {counted(blank, 'blank row')}")


def _is_decoration(cells: Sequence[str], under_header: bool) -> bool:
    """Markdown and SQL clients draw a line under the header, and the clients count the rows at the end."""
    if under_header:
        return any(cells) and all(re.fullmatch(r":?--[-+:]*", cell) for cell in cells if cell)
    return len(cells) == 1 and re.fullmatch(r"\(\d+ row(s|\(s\))?( affected)?\)", cells[0]) is not None


def check_width(origin: Origin, line: int, cells: Sequence[object]) -> None:
    if len(cells) > MAX_COLUMNS:
        raise origin.error(line, f"{len(cells):,} cells, but the limit for a row is {MAX_COLUMNS:,}")


def _pass_over_titles(origin: Origin, header: Header, positions: list[int]) -> None:
    """Sorting a file, or joining two, puts rows above its header. They must not be taken for titles."""
    width, above = len(header.names), header.above
    numbers = [*(number for number, _ in above), header.line]
    # A first line with a blank one under it is a title, even if it has a comma.
    set_apart = len(numbers) > 1 and numbers[1] > numbers[0] + 1
    for number, cells in above[set_apart:]:
        is_wide = len(cells) >= (width if header.separator else max(positions) + 1)  # a sheet stores no gaps
        if is_wide and sum(map(bool, cells)) >= min(width, 2) and all(cells[i] for i in positions):
            raise origin.error(
                number,
                f"this could be a row of data, but {origin.unit} {header.line} reads as the header; "
                "remove what stands above it, move it to the top, or pass --header if there is none",
            )
    if above:
        lines, first = counted(len(above), origin.unit), " ".join(above[0][1]).strip()
        log.warning(f"{origin.name}: passed over {lines} above the header, starting with {first!r:.80}")


def doubt_header(origin: Origin, header: Header, position: int, wanted: Wanted) -> None:
    """In a file with no header, a label such as "question" can pass for the name of the texts' column."""
    name, others = header.names[position], header.names[:position] + header.names[position + 1 :]
    column = {number: cells[position][:1000] for number, cells in header.below if position < len(cells)}
    if wanted.recognised(header.names) > 1 or plain(name) in wanted.given:
        return
    if 2 * sum(len(cell.split()) > 3 for cell in column.values()) > len(column):
        return
    advice = "if there is no header, name the columns with --header; if there is, pass --text-column"
    again = [number for number, cell in column.items() if plain(cell) == plain(name)]
    others = [other for other in others if plain(other) not in ("", "id", "index")]
    if again and others:
        cause = f"this reads as the header, but {name!r} recurs as a value on {origin.unit} {again[0]}"
        raise origin.error(header.line, f"{cause}; {advice}")
    like_labels = not any(" " in cell for cell in column.values())
    recur = 0 < 2 * len(set(filter(None, column.values()))) <= sum(map(bool, column.values()))
    like_a_row = any(len(other.split(maxsplit=3)) > 2 or other.isdecimal() for other in others)
    if not others and plain(name) == "text":
        return
    if (others and (recur or (like_labels and like_a_row))) or _is_like_its_rows(header, position):
        note = f"took this for the header, and the words under {name!r} for the texts"
        origin.warn(header.line, f"{note}; {advice}")


def _is_like_its_rows(header: Header, position: int) -> bool:
    """Whether another name recurs in its column, or the few texts are words and no row has a number."""
    rows = [cells for _, cells in header.below if len(cells) >= len(header.names)]
    others = [(i, name) for i, name in enumerate(header.names) if name and i != position]
    if any(cells[i] == name for cells in rows for i, name in others):
        return True
    words = all(re.fullmatch(r"[A-Za-z_-]{1,30}", cells[position]) for cells in rows)
    few = 0 < len(rows) < HEAD_ROWS - 1  # among more, labels would recur
    return words and few and not any(re.search(r"\d", cell[:40]) for cell in rows[0])


def _doubt_marks(origin: Origin, header: Header, positions: Sequence[int]) -> None:
    """Names are matched without their punctuation, which may be another dialect's and stay in every cell."""
    for name in (header.names[position] for position in positions):
        note = f"the cells of {name!r:.60} keep the marks that its name has"
        if name.endswith((",", ";", "|")):  # as when a spreadsheet with another separator saves a CSV file
            return origin.warn(header.line, f"{note}; remove the {name[-1]!r} that pad the rows")
        if name.startswith("'") and name.endswith("'"):
            return origin.warn(header.line, f'{note}; only " quotes a cell, so save the file with those')
