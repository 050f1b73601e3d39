"""From the distinct texts of a column to its labels: their type, their order and their places."""

import itertools
import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tcompiler.io.events.vocabulary import Words
from tcompiler.io.fields import EXACT_FLOAT_LIMIT
from tcompiler.io.problems import Defect, quoted, warn
from tcompiler.native.memory import Array, require

MAX_LABEL_CHARACTERS = 4096
# What stands for no value among numbers. Among texts these are labels, as NA is Namibia.
MISSING_MARKS = r"(?i:na|#?n/a|<na>|null|none|\\n|[-?.])"

# A leading zero or plus sign marks a code, such as a postcode or a telephone number.
_DIGITS = r"-?(?:0|[1-9][0-9]{0,18})"
_WHOLE_NUMBERS = re.compile(rf"(?:{_DIGITS}(?:\.0+)?\0)++")
_NUMBERS = re.compile(rf"(?:{_DIGITS}(?:\.[0-9]+)?(?:[eE][+-][0-9]{{1,3}})?\0)++")
_DAY_AND_MONTH = r"\d\d?[-./ ](?:\d\d?|[A-Za-z]{3,9})[-./ ]|[A-Za-z]{3,9} \d\d?,? "
_YEAR_LAST_DATES = re.compile(rf"(?:(?:{_DAY_AND_MONTH})(?:\d\d)?\d\d(?: [^\0]*)?\0){{2,}}+")


class Labels(NamedTuple):
    """A mode's labels, and the coordinate of each word of the vocabulary; -1 if it has none."""

    labels: Array
    places: Array


def missing_cell(column: str, line: int) -> Defect:
    return Defect(
        f"the cell in column {quoted(column)} is missing; fill it in, or "
        'pass missing="drop" (--missing drop) to leave out such rows',
        line,
    )


def tidy(text: str) -> str:
    """One spelling for texts that look the same."""
    return text if text.isascii() else unicodedata.normalize("NFC", text).replace("\xa0", " ")


def sorted_labels(vocabulary: Words, column: str, drop: bool, file: str) -> Labels:
    """Numbers in rising order if every word is one, or else text by code point."""
    text, words = _words(vocabulary, column)
    if (found := _numeric_labels(text, words, column, file)) is not None:
        if not drop and (found.places < 0).any():
            raise missing_cell(column, int(vocabulary.lines[found.places.argmin()]))
        return found
    _warn_of_surprises(text, words, column, file)
    longest = max(map(len, words), default=0)
    if longest > MAX_LABEL_CHARACTERS:
        raise Defect(
            f"a label in column {quoted(column)} is longer than the limit of "
            f"{MAX_LABEL_CHARACTERS:,} characters; check its quotes, or leave out the column",
            int(vocabulary.lines[[*map(len, words)].index(longest)]),
        )
    require(12 * longest * len(words), f"sorting the {len(words):,} labels of {quoted(column)}")
    return Labels(*np.unique(np.array(words, str), return_inverse=True))


def given_labels(vocabulary: Words, column: str, given: Array, drop: bool) -> Labels:
    """The caller's labels, in the caller's order. With `drop`, other words may occur."""
    _, words = _words(vocabulary, column)
    keys: list[object] = [*words]
    if given.dtype.kind in "iuf":
        known, keys = given.tolist(), [*map(_number_or_text, words)]
    else:
        known = [tidy(label) for label in given.astype(str).tolist()]
    place_of = {label: place for place, label in enumerate(known)}
    if len(place_of) < len(known):
        raise Defect(f"the labels given for {quoted(column)} are not distinct; remove the repeats")
    places = np.array([place_of.get(key, -1) for key in keys], np.int64)
    if not drop and (places < 0).any():
        word = int(places.argmin())
        raise Defect(
            f"{quoted(words[word])} is not among the labels given for {quoted(column)}; add it, "
            'or pass missing="drop" (--missing drop) to leave out such rows',
            int(vocabulary.lines[word]),
        )
    return Labels(given, places)


def _words(vocabulary: Words, column: str) -> tuple[str, list[str]]:
    encoded = vocabulary.text
    try:
        text = tidy(encoded.decode())
    except UnicodeDecodeError as error:
        raise Defect(
            f"a label in column {quoted(column)} is not UTF-8 text; "
            'pass the encoding of the file, such as encoding="cp1252" (--encoding cp1252)',
            int(vocabulary.lines[encoded.count(b"\0", 0, error.start)]),
        ) from None
    words = text.split("\0")[:-1]
    if encoded.isascii():
        return text, words
    words = [word.strip() for word in words]
    return "\0".join([*words, ""]), words


def _numeric_labels(text: str, words: list[str], column: str, file: str) -> Labels | None:
    absent = rf"(?:{MISSING_MARKS}|nan|NaN)"
    if not re.fullmatch(rf"(?:(?:[-+.0-9eE]++|{absent})\0)++", text):
        return None
    present = np.ones(len(words), bool)
    if re.search(rf"\0{absent}\0", "\0" + text):
        present[:] = [not re.fullmatch(absent, word) for word in words]
        words = list(itertools.compress(words, present))
        text = "\0".join([*words, ""])
    if (numbers := _numbers(text, words)) is None:
        return None
    labels, inverse = np.unique(numbers, return_inverse=True)
    # 1 and 1.0 are one number, but 1.1 and 1.10 may be two versions.
    if len(labels) < len(words) and not _WHOLE_NUMBERS.fullmatch(text):
        warn(
            file, f"column {quoted(column)} is read as text, to keep {_twins(words, inverse)} apart"
        )
        return None
    places = np.full(len(present), -1)
    places[present] = inverse
    return Labels(labels, places)


def _warn_of_surprises(text: str, words: list[str], column: str, file: str) -> None:
    subject = f"column {quoted(column)}"
    if _YEAR_LAST_DATES.fullmatch(text):
        warn(file, f"the dates in {subject} are sorted as text; write 2024-01-31, or pass labels=")
    folded = unicodedata.normalize("NFKC", text).casefold().replace(".\0", "\0")
    if folded != text and len(set(keys := folded.split("\0")[:-1])) < len(set(words)):
        spellings = dict(zip(words, keys, strict=True))
        twins = _twins([*spellings], spellings.values())
        warn(file, f"{twins} in {subject} look alike, and are kept as different labels")


def _twins(words: list[str], keys: Iterable[object]) -> str:
    """The first two of some distinct words that have one key."""
    firsts: dict[object, str] = {}
    pairs = ((firsts.setdefault(key, word), word) for key, word in zip(keys, words, strict=True))
    return " and ".join(map(quoted, next((pair for pair in pairs if pair[0] != pair[1]), ())))


def _numbers(text: str, words: list[str]) -> Array | None:
    if _WHOLE_NUMBERS.fullmatch(text):
        try:
            return np.array([int(word.partition(".")[0]) for word in words], np.int64)
        except OverflowError:
            return None
    if not _NUMBERS.fullmatch(text):
        return None
    numbers = np.array([*map(float, words)])
    if not (np.abs(numbers) < EXACT_FLOAT_LIMIT).all():
        return None
    return numbers.astype(np.int64) if (numbers == np.floor(numbers)).all() else numbers


def _number_or_text(word: str) -> object:
    if re.fullmatch(r"[+-]?[0-9]{1,20}", word):
        return int(word)
    return float(word) if _NUMBERS.fullmatch(word + "\0") else word
