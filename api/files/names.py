"""The names that users give to classes and categories, in a text file or in Python."""

import csv
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral
from pathlib import Path
from typing import NamedTuple

Names = str | os.PathLike | Mapping[int, str] | Sequence[str]
Colour = tuple[int, int, int]

MAX_ID = 65_534
ID = r"-?\d+(?:\.0+)?"  # spreadsheets and pandas may write 3 as 3.0
HEX = r"#[0-9a-fA-F]{6}|#[0-9a-fA-F]{3}"
SEPARATOR = r"(?:\s*[,;:]\s*|\s+[-=]\s+|[.)]?\s+)"
KEY_FIRST = re.compile(rf"(?:(?P<id>{ID}){SEPARATOR})?(?:(?P<hex>{HEX}){SEPARATOR})?(?P<name>.*)")
COLOUR_LAST = re.compile(rf"(.*?){SEPARATOR}(#[0-9a-fA-F]{{6}})")
CVAT = re.compile(r"([^:]+):\s*(\d+),\s*(\d+),\s*(\d+)\s*(?::[^:]*){0,2}")
#: The words that may head each column, the most telling first. A label may be an id or a name.
ID_HEADINGS = ("id", "index", "value", "number", "category", "class", "label")
NAME_HEADINGS = ("name", "names", "classes", "labels", "class", "category", "label")
UNMARKED = {"unlabelled", "unlabeled", "unmarked", "void", "ignore", "none"}
UNMARKED |= {"_background_", "__background__"}


class Entry(NamedTuple):
    name: str
    id: int | None = None
    colour: Colour | None = None


def category_names(names: Names, count: int) -> dict[int, str]:
    """Names for discovered categories 0 to `count` - 1. Those that share a name are to be merged.

    Examples
    --------
    >>> from dpyseg.api.files.names import category_names
    >>> category_names(["sky", "grass", "sky"], 4)
    {0: 'sky', 1: 'grass', 2: 'sky'}
    """
    entries = read_entries(names)
    with _named(names):
        by_id = _by_id(_counted(entries, 0))
        if unknown := [id for id in by_id if not 0 <= id < count]:
            raise ValueError(
                f"there is no category {unknown[0]} to call {by_id[unknown[0]]!r}: "
                f"they run from 0 to {count - 1}"
            )
    return by_id


def marker_names(names: Names, entries: list[Entry], marked: Collection[int]) -> dict[int, str]:
    """Names for marker ids from 1. The `marked` ids may settle where a plain list starts."""
    with _named(names):
        if entries[0].id is None and entries[0].colour is None:
            entries = _plain_list(entries, marked)
        by_id = _by_id(_with_colour_ids(entries))
        if wrong := [id for id in by_id if not 0 <= id <= MAX_ID]:
            raise ValueError(f"the id {wrong[0]} is not between 0 and {MAX_ID}")
    return {id: name for id, name in by_id.items() if id}


def colour_ids(entries: list[Entry]) -> dict[Colour, int]:
    """The id of each colour that has a name, which is 0 for that of unmarked pixels."""
    return {
        colour: id
        for _, id, colour in reversed(_with_colour_ids(entries))
        if colour is not None and id is not None
    }


def hex_of(colour: Colour) -> str:
    return "#" + bytes(colour).hex()


def source_of(names: Names) -> str:
    """How messages refer to the names."""
    return os.fspath(names) if isinstance(names, str | os.PathLike) else "names"


def read_entries(names: Names) -> list[Entry]:
    """At least one name, each with the id and the colour that were written beside it."""
    with _named(names):
        if isinstance(names, str | os.PathLike):
            entries = _parse(_lines(Path(names)))
        elif isinstance(names, Mapping):
            if wrong := [key for key in names if not isinstance(key, Integral)]:
                raise ValueError(f"the id {wrong[0]!r} is not a whole number")
            entries = [Entry(name, int(id)) for id, name in names.items()]
        else:
            entries = [Entry(name) for name in names]
        if not entries:
            raise ValueError("there are no names in it")
        seen: dict[Colour, str] = {}
        for place, (name, _, colour) in enumerate(entries, 1):
            if not isinstance(name, str) or not name.strip():
                raise ValueError(f"name {place} must be some text, not {name!r}")
            if colour and seen.setdefault(colour, name) != name:
                raise ValueError(f"{hex_of(colour)} is called both {seen[colour]!r} and {name!r}")
    return [entry._replace(name=" ".join(entry.name.split())) for entry in entries]


@contextmanager
def _named(names: Names) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, csv.Error) as error:
        cause = getattr(error, "strerror", None) or error
        raise ValueError(f"{source_of(names)}: {cause}") from error


def _counted(entries: list[Entry], start: int) -> list[Entry]:
    return [e._replace(id=id) if e.id is None else e for id, e in enumerate(entries, start)]


def _with_colour_ids(entries: list[Entry]) -> list[Entry]:
    """Colours with no ids count from 1, apart from a black background, as in CVAT's label maps."""
    grounds = [
        entry
        for entry in entries
        if entry.id is None
        and entry.colour in ((0, 0, 0), (255, 255, 255))
        and entry.name.casefold() in {*UNMARKED, "background"}
    ]
    classes = [entry for entry in entries if entry not in grounds]
    return [entry._replace(id=0) for entry in grounds[:1]] + _counted(classes, 1)


def _plain_list(entries: list[Entry], marked: Collection[int]) -> list[Entry]:
    if entries[0].name == "__ignore__" and len(entries) > 1:  # labelme's name for -1
        entries = entries[1:]
    first = entries[0].name
    if first.casefold() == "background" and 0 < max(marked, default=0) != len(entries):
        raise ValueError(
            f"{first!r} could be the unmarked value or the first class: "
            f"number the lines, starting with '0 {first}' or '1 {first}'"
        )
    return _counted(entries, 0 if first.casefold() in UNMARKED else 1)


def _by_id(entries: list[Entry]) -> dict[int, str]:
    by_id: dict[int, str] = {}
    for name, id, _ in entries:
        assert id is not None
        if by_id.setdefault(id, name) != name:
            raise ValueError(f"the id {id} is called both {by_id[id]!r} and {name!r}")
    return dict(sorted(by_id.items()))


def _lines(path: Path) -> list[str]:
    """Without comments and empty rows."""
    text = path.read_text("utf-8-sig", errors="replace")
    if "\ufffd" in text or "\0" in text:
        raise ValueError("it is not UTF-8 text: save it as UTF-8, or as 'CSV UTF-8'")
    lines = [line.strip(" \xa0\x1a") for line in text.splitlines()]
    return [line for line in lines if line.strip(',;"\t ') and not re.match(r"#(\s|$)|sep=", line)]


def _parse(lines: list[str]) -> list[Entry]:
    if not lines:
        return []
    if (table := _table(lines)) is not None:
        return table
    entries = [_entry(line) for line in lines]
    keys = [(entry.id is not None, entry.colour is not None) for entry in entries]
    if all(key[0] for key in keys) or set(keys) == {(False, True)}:
        return entries
    # A plain list may hold a name such as "2 wheeler", but not mostly such names.
    keyed = [line for line in lines if re.match(rf"({ID}\s*[,;:\t]|({HEX})\b)", line)]
    if keyed or any(key[1] for key in keys) or 2 * sum(map(any, keys)) > len(keys):
        usual = max((key for key in keys if any(key)), key=keys.count, default=None)
        odd = next(line for line, key in zip(lines, keys, strict=True) if key != usual)
        raise ValueError(
            f"the line {odd!r} is unlike the others: write each as '3 sky' or '#ff0000 sky', "
            "or give only names"
        )
    names = [_unquoted(line) for line in lines]
    if all(re.fullmatch(ID, name) for name in names[1:]) and names[0].casefold() == "id":
        raise ValueError("it has ids, but no column of names")
    return [Entry(name) for name in names[names[0].casefold() in NAME_HEADINGS[:-1] :]]


def _entry(line: str) -> Entry:
    line = _unquoted(line)
    if match := CVAT.fullmatch(line):
        red, green, blue = map(int, match.groups()[1:])
        if max(red, green, blue) > 255:
            raise ValueError(f"the colour in {line!r} goes above 255")
        return Entry(match[1].strip(), colour=(red, green, blue))
    match = KEY_FIRST.fullmatch(line)
    assert match
    name, colour = match["name"], match["hex"]
    if not colour and (last := COLOUR_LAST.fullmatch(name)):
        name, colour = last.groups()
    return Entry(_unquoted(name), _id(match["id"]), _colour(colour))


def _table(lines: list[str]) -> list[Entry] | None:
    """The rows of a spreadsheet, whose columns are known by their headings or their content."""
    if all(CVAT.fullmatch(line) for line in lines):
        return None
    for delimiter in "\t;,":
        cells = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        rows = [[cell.strip() for cell in row] for row in cells]
        if len(rows[0]) > 1 and len(rows) == len(lines):
            break
    else:
        return None
    words = [re.split(r"[\W_]+", cell.casefold())[-1] for cell in rows[0]]
    has_key = any(re.fullmatch(f"{ID}|{HEX}", cell) for cell in rows[0])
    has_header = not has_key and bool({*ID_HEADINGS, *NAME_HEADINGS} & set(words))
    body = rows[has_header:]
    if any(any(row[len(words) :]) for row in body):
        if has_header:
            raise ValueError(
                f"a row has more cells than the header: quote names with {delimiter!r}"
            )
        return None
    columns = [[(row[i:] or [""])[0] for row in body] for i in range(len(words))]

    def find(pattern: str, headings: Sequence[str], taken: Sequence[int | None]) -> int | None:
        fitting = [
            i
            for i, column in enumerate(columns)
            if i not in taken and all(re.fullmatch(pattern, cell) for cell in column)
        ]
        if has_header and headings:
            return next((i for word in headings for i in fitting if words[i] == word), None)
        return fitting[0] if fitting else None

    ids = find(ID, (*ID_HEADINGS, ""), [])
    colours = find(HEX, (), [])
    names = find(".*", NAME_HEADINGS, [ids, colours])
    if has_header and (names is None or (ids is None and set(words) & set(ID_HEADINGS[:4]))):
        raise ValueError("it needs a column 'name', and a whole number in each row of any 'id'")
    filled = sum(map(any, columns))
    if names is None or not (has_header or filled == 1 + (ids is not None) + (colours is not None)):
        return None
    if ids is None and colours is None and not has_header:
        return None
    return [
        Entry(
            name,
            None if ids is None else _id(columns[ids][row]),
            None if colours is None else _colour(columns[colours][row]),
        )
        for row, name in enumerate(columns[names])
        if name or ids is None  # a row for each category may be filled in only in part
    ]


def _unquoted(text: str) -> str:
    text = text.strip().rstrip(",;\t")
    quoted = re.fullmatch(r'"((?:[^"]|"")*)"', text)
    return quoted[1].replace('""', '"') if quoted else text


def _id(text: str | None) -> int | None:
    return int(text.partition(".")[0]) if text else None


def _colour(text: str | None) -> Colour | None:
    if not text:
        return None
    digits = text[1:] if len(text) == 7 else "".join(2 * digit for digit in text[1:])
    red, green, blue = bytes.fromhex(digits)
    return red, green, blue
