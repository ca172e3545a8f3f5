"""The chronological order of visits, for training and for reports."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import pairwise
from typing import Any

from cytoserve.errors import InputError

DAYS_PER_UNIT = {
    "m(?:in|inute)": 1 / 1440,
    "h(?:r|our)?": 1 / 24,
    "d(?:ay)?": 1,
    "w(?:k|eek)?": 7,
    "m(?:o|onth)?": 30.44,
    "y(?:r|ear)?": 365.25,
}
DATE_FORMATS = (
    "%d %m %Y", "%m %d %Y", "%Y %m %d", "%d %m %y", "%m %d %y", "%y %m %d", "%m %Y", "%Y %m",
    "%d %b %Y", "%d %b %y", "%b %d %Y", "%b %Y", "%d %B %Y", "%B %d %Y", "%B %Y",
)  # fmt: skip
COMPACT_DATE_FORMATS = {6: ("%d%m%y", "%m%d%y", "%y%m%d", "%Y%m"), 8: ("%d%m%Y", "%m%d%Y", "%Y%m%d")}
"""The formats of a date with no separators, by its length."""
PLAUSIBLE_YEARS = range(1950, 2100)
TIME_FORMATS = ("", " %H:%M", " %H:%M:%S")
PHASE_PATTERNS = (
    "(?:at |initial )?(?:diagnosis|dx|presentation|screening|enroll?ment)",
    "baseline|bl|pre|before",
    "mid|during|on",
    "post|after|end of|eot|eoi",
    "follow ?up|fu",
)
"""The phases of a course of treatment, in order."""
BASELINE_PHASE = 1
GENERIC_EVENTS = frozenset({"", "treatment", "therapy", "tx", "dose"})

# The dash is a sign in `day -7`, but not in `day-7`.
_NUMBER = re.compile(r"(?:(?<!\w)-)?\d+(?:\.\d+)?")
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d(?:[ t]\d\d:.*)?")
_DATE = re.compile(r"\d{1,2}[/. -](\d{1,2}|[a-z]{3,9})[/. -]\d{2,4}( .*)?")
_DAY_AND_MONTH = re.compile(
    r"\d{1,2}[/. -]+(?:jan|feb|mar|apr|may|june?|july?|aug|sept?|oct|nov|dec)(?:[a-z]*(?:uary|ber)|ch|il|ust)?"
)
_COMPACT_DATE = re.compile(r"\d{6}|\d{8}")
_DASHED_NUMBER = re.compile(r"([a-z]+)-(\d+)")
_ORDINAL = re.compile(r"(\d+)[.):_ -]+[^\W\d_].*")
_RELATIVE_WORD = re.compile(r"(?<![a-z])(?:(pre|before|prior)|post|after)(?![a-z])")
_SORTABLE_TEMPLATE = re.compile(r"[^0]*0(?:[^0]*[^\W\d_][^0]*0)*[^0]*")
"""A name with its numbers replaced by 0, if it has one number or a letter between every two, as in `C1D15`."""


def order_visits(names: Sequence[str]) -> list[int]:
    """Return the indices of the distinct `names` in chronological order, whatever order they are listed in.

    The names can be dates, durations (`day 15`, `month 3`), names that differ only in their numbers (`C1D15`, `C2D1`),
    numbered names (`1 induction`) or phases (`pre`, `post`). A diagnosis or a baseline can precede any of these.

    Raises:
        InputError: `ambiguous_visits` if the names do not determine the order.
    """
    order = _infer_signed_order([name.casefold().strip() for name in names])
    if order is None:
        raise _make_order_error(names)
    return order


def order_cohort_visits(subject_visits: Iterable[tuple[str, str]]) -> list[str]:
    """Return the distinct visits of a cohort in chronological order.

    If `order_visits` cannot sort the names, and they are not dates, the order in which the subjects list them decides.

    Args:
        subject_visits: The subject and the visit of each row, in manifest order.

    Raises:
        InputError: `ambiguous_visits` if the subjects contradict each other, or leave two visits unordered.
    """
    earlier_visits: dict[str, set[str]] = defaultdict(set)
    predecessors: dict[str, set[str]] = defaultdict(set)
    for subject, visit in dict.fromkeys(subject_visits):
        predecessors[visit] |= earlier_visits[subject]
        earlier_visits[subject].add(visit)
    names = list(predecessors)
    if any(_DATE.fullmatch(name.casefold()) for name in names):
        return [names[index] for index in order_visits(names)]
    with suppress(InputError):
        return [names[index] for index in order_visits(names)]
    ordered_names = []
    while predecessors:
        first_visits = [visit for visit, earlier in predecessors.items() if predecessors.keys().isdisjoint(earlier)]
        if len(first_visits) != 1:
            raise _make_order_error(names, " or from the order of each subject's rows")
        ordered_names.append(first_visits[0])
        del predecessors[first_visits[0]]
    return ordered_names


def _make_order_error(names: Sequence[str], other_source: str = "") -> InputError:
    return InputError(
        "ambiguous_visits",
        f"the order of the visits {', '.join(names)} cannot be inferred from their names{other_source}. Number them, "
        "as in '1 induction' and '2 consolidation', or use days or dates such as 'day 15' or 2024-01-31.",
    )


def _infer_signed_order(names: Sequence[str]) -> list[int] | None:
    """Sort `names`, in which the dash of `d-7` can be a minus sign if another name, such as `d1`, has no dash.

    Beside `d0` or `d+14` it is a minus sign. Otherwise both interpretations must give the same order.
    """
    prefixes = "|".join({match[1] for name in names if (match := _DASHED_NUMBER.fullmatch(name))})
    numbers = [match[1] for name in names if (match := re.fullmatch(rf"(?:{prefixes}) ?(\+?\d+)", name))]
    if not prefixes or not numbers:
        return _infer_order(names)
    order = _infer_order(
        [match.expand(r"\1 -\2") if (match := _DASHED_NUMBER.fullmatch(name)) else name for name in names]
    )
    is_signed = any(number.startswith("+") or int(number) == 0 for number in numbers)
    return order if is_signed or order == _infer_order(names) else None


def _infer_order(names: Sequence[str]) -> list[int] | None:
    if len(names) < 2:
        return list(range(len(names)))
    if (order := _order_times(names)) is not None:
        return order
    phases = [_parse_phase(name) for name in names]
    if all(phases):
        events = {phase[1] for phase in phases if phase} - GENERIC_EVENTS
        # `post-induction` can precede `pre-transplant`.
        return _sort_distinct([phase and phase[0] for phase in phases]) if len(events) <= 1 else None
    first_indices = {
        index: phase[0]
        for index, phase in enumerate(phases)
        if phase and phase[0] <= BASELINE_PHASE and phase[1] in GENERIC_EVENTS
    }
    later_indices = [index for index in range(len(names)) if index not in first_indices]
    later_names = [names[index] for index in later_indices]
    if len(set(first_indices.values())) != len(first_indices) or not first_indices:
        return None
    if BASELINE_PHASE in first_indices.values() and any(_may_precede_baseline(name) for name in later_names):
        return None
    if (order := _infer_order(later_names)) is None:
        return None
    return [*sorted(first_indices, key=first_indices.__getitem__), *(later_indices[index] for index in order)]


def _may_precede_baseline(name: str) -> bool:
    numbers = _NUMBER.findall(name)
    return _is_before_event(name) or not numbers or any(number.startswith("-") for number in numbers)


def _is_before_event(name: str) -> bool:
    return any(_RELATIVE_WORD.findall(name))


def _order_times(names: Sequence[str]) -> list[int] | None:
    """Sort dates, durations and numbered names."""
    if all(map(_ISO_DATE.fullmatch, names)):
        return _sort_distinct(names)
    if date_orders := _list_date_orders(names):
        return date_orders[0] if all(order == date_orders[0] for order in date_orders) else None
    if any(_DATE.fullmatch(name) or _DAY_AND_MONTH.fullmatch(name) for name in names):
        return None
    durations = [_parse_duration(name) for name in names]
    if all(durations):
        if _has_ambiguous_duration(names):
            return None
        has_one_origin = len({duration[1] for duration in durations if duration}) == 1
        return _sort_distinct([duration and duration[0] for duration in durations]) if has_one_origin else None
    templates = {_NUMBER.sub("0", name) for name in names}
    starts_with_year = all(re.match(r"\d{4}\D", name) for name in names)
    if len(templates) == 1 and (starts_with_year or _SORTABLE_TEMPLATE.fullmatch(templates.pop())):
        return _sort_distinct([[float(number) for number in _NUMBER.findall(name)] for name in names])
    ordinals = [int(match[1]) for name in names if (match := _ORDINAL.fullmatch(name))]
    return _sort_distinct(ordinals) if len(ordinals) == len(names) and not any(durations) else None


def _list_date_orders(names: Sequence[str]) -> list[list[int] | None]:
    """Return the order of `names` under each date format that all of them match."""
    texts = [" ".join(re.split(r"[/., -]+", name)) for name in names]
    orders = []
    for date_format in DATE_FORMATS:
        for time_format in TIME_FORMATS:
            with suppress(ValueError):
                orders.append(_sort_distinct([datetime.strptime(text, date_format + time_format) for text in texts]))
    if all(map(_COMPACT_DATE.fullmatch, names)) and len(set(map(len, names))) == 1:
        for date_format in COMPACT_DATE_FORMATS[len(names[0])]:
            with suppress(ValueError):
                dates = [datetime.strptime(name, date_format) for name in names]
                if all(date.year in PLAUSIBLE_YEARS for date in dates):
                    orders.append(_sort_distinct(dates))
    return orders


def _has_ambiguous_duration(names: Sequence[str]) -> bool:
    """Return True for `day 8 pre-dose`, which can be day 8 or day -8, and for `30m` (minutes or months) beside `2h`."""
    for name in names:
        has_pre = "pre" in _RELATIVE_WORD.findall(name)
        has_leading_unit = any(re.search(rf"(?<![a-z\d])(?:{unit})s?[ _.-]?\d", name) for unit in DAYS_PER_UNIT)
        if has_pre and has_leading_unit and not _NUMBER.findall(name)[0].startswith("-"):
            return True
    words = {word for name in names for word in re.findall("[a-z]+", name)}
    return "m" in words and any(re.fullmatch("(?:h|hr|hour|min|minute)s?", word) for word in words)


def _parse_duration(name: str) -> tuple[float, str] | None:
    """Return the days in a name such as `week 2` or `3 days before surgery`, and the event that they count from."""
    for unit, days in DAYS_PER_UNIT.items():
        number = f"({_NUMBER.pattern})"
        pattern = rf"(?<![a-z\d])(?:{unit}s?[ _.-]??\+?{number}|{number}[ _-]?{unit}s?)(?![a-z\d])"
        if (match := re.search(pattern, name)) and len(_NUMBER.findall(name)) == 1:
            remainder = f"{name[: match.start()]} {name[match.end() :]}"
            count = float(match[1] or match[2])
            event = " ".join(re.findall(r"\w+", _RELATIVE_WORD.sub("", remainder)))
            return days * (-abs(count) if _is_before_event(remainder) else count), event
    return None


def _parse_phase(name: str) -> tuple[int, str] | None:
    """Return the index in `PHASE_PATTERNS` and the event, such as `(3, "surgery")` for `post-surgery`."""
    words = " ".join(re.findall(r"[^\W_]+", name))
    for phase, pattern in enumerate(PHASE_PATTERNS):
        if match := re.fullmatch(rf"(?:{pattern})(?: ([a-z ]+)|(treatment|therapy|dose|op))?", words):
            return phase, match[1] or match[2] or ""
    return None


def _sort_distinct(keys: Sequence[Any]) -> list[int] | None:
    """Return the indices that sort `keys`, or None if two are equal."""
    order = sorted(range(len(keys)), key=keys.__getitem__)
    return None if any(keys[first] == keys[second] for first, second in pairwise(order)) else order
