"""Reads the cells of a column as dates or as prices. One form must fit them all, and no other may."""

import contextlib
import functools
import re
import statistics
from datetime import datetime, timedelta

import numpy as np

ORDERS = ("dmy", "mdy", "ymd")
MARKS = {"point": (".", ","), "comma": (",", ".")}  # the decimal mark, and what may then separate thousands
MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")

GAP = re.compile(r"[-–—.]*|#?n[./]?a\.?|#n/a .*|<na>|-?nan|-?1\.#(ind|qnan)|nd|null|none", re.IGNORECASE)
# A number, between the two places where its unit may be.
NUMBER = re.compile(r"([^\d:(−-]*?)\s*\+?([.,]?\d(?:[\d.,'’\s]*\d)?\.?(?:[eE][-+]?\d+)?)\s*([^\d)−-]*)")
DATE_AND_TIME = re.compile(
    r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\W+)?(?P<day>.+?)"
    r"(?:[t ,]+(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:\.\d+)?))? ?(?P<half>[ap]m)? ?[a-z]* ?)?"
    # Without a time, a zone needs its colon, or it would take the end of the date.
    r"(?:(?P<sign>[-+])(?P<zone_hours>\d\d?)(?(hour):?|:)(?P<zone_minutes>\d\d)?)?(?: ?[(\[].*)?"
)
# Each letter stands for a field: Y has four digits, n one or two, and M is a month's name.
# These layouts have one order. The order of nnY and nnn has to be found.
LAYOUTS = {"Ynn": "ymd", "YMn": "ymd", "nMY": "dmy", "nMn": "dmy", "MnY": "mdy", "Mnn": "mdy"}
LAYOUTS |= {"Yn": "ym", "YM": "ym", "nY": "my", "MY": "my"}


def is_gap(cell):
    return bool(GAP.fullmatch(cell))


def is_number(cell):
    return unit(cell) is not None and not is_gap(cell)


def is_split_number(start, separator, end):
    """Whether two cells may be one positive number, which lacked its quotes."""
    found = NUMBER.fullmatch(start + separator + end)
    return bool(found and is_number(start) and is_number(end) and _numbers(found[2]))


def unit(cell):
    """What is written round a number, such as "$". None if `cell` is no number."""
    found = NUMBER.fullmatch(cell.lstrip("-−"))
    return found and (found[1] + found[3]).strip()


def date_style(cell):
    """Whether a date is written to the "day" or the "month", or is a plain "number". None for anything else."""
    return _written_dates(cell)[0] or ("number" if _counted_dates(cell) else None)


def read_numbers(cells, name, decimal=None):
    """The prices in `cells`, which are keyed by line, with NaN for a gap. All have the same unit or sign, if any."""
    parts = {line: NUMBER.fullmatch(cell) for line, cell in cells.items() if not is_gap(cell)}
    units = {line: unit(cells[line]) for line in parts}
    usual = statistics.mode(units.values())
    readings = {line: _numbers(found[2]) if found and units[line] == usual else {} for line, found in parts.items()}
    fitting, line = _common_forms(readings, [decimal] if decimal else MARKS)
    if not fitting:
        raise ValueError(
            f"on line {line}, column {name!r} holds {cells[line]!r}, which is not a positive number written as the "
            "others are. Correct it, or leave it empty if the price is missing."
        )
    for line, values in readings.items():
        # A point is a decimal mark unless a cell shows otherwise, so only a comma can leave a doubt.
        if len(fitting) > 1 and "," in parts[line][2]:
            raise ValueError(
                f"on line {line}, {cells[line]!r} may be {values['point']:g} or {values['comma']:g}. "
                "Pass --decimal point for the first, or --decimal comma for the second."
            )
    return [readings[line][fitting[0]] if line in readings else np.nan for line in cells]


def read_dates(cells, order=None):
    """The local time and the UTC time of each of `cells`, which are keyed by line."""
    readings = {line: _written_dates(cell)[1] or _counted_dates(cell) for line, cell in cells.items()}
    fitting, line = _common_forms(readings, [order] if order else ORDERS)
    if not fitting:
        expected = f"--dates {order}" if order else "the order of day and month above it"
        raise ValueError(f"on line {line}, {cells[line]!r} does not fit {expected}. Write year-month-day.")
    # A year of two digits comes last, unless the dates would be closer together if it came first.
    spans = {form: np.ptp([dates[form][0].toordinal() for dates in readings.values()]) for form in fitting}
    fitting = [form for form in fitting if form != "ymd" or form == min(spans, key=spans.get)]
    for line, dates in readings.items():
        if len({dates[form] for form in fitting}) > 1:
            choices = ", or ".join(f"--dates {form} for {dates[form][0]:%d %B %Y}" for form in fitting)
            raise ValueError(f"on line {line}, in {cells[line]!r} the day or the month may be first. Pass {choices}.")
    return [dates[fitting[0]] for dates in readings.values()]


def _common_forms(readings, forms):
    """The forms in which every line can be read. If there are none, also the line that leaves none."""
    for line, values in readings.items():
        if not (forms := [form for form in forms if form in values]):
            return [], line
    return forms, None


def _numbers(text):
    """The positive number that `text` is under each decimal mark that fits it."""
    values = {}
    for form, (mark, thousands) in MARKS.items():
        gap = rf"[{thousands}'’\s]"
        if re.fullmatch(rf"(\d*|(?!0)\d{{1,3}}({gap}\d{{2,3}})*{gap}\d{{3}})([{mark}]\d*)?([eE].*)?", text):
            values[form] = float(re.sub(gap, "", text).replace(mark, "."))
    return {form: value for form, value in values.items() if 0 < value < np.inf}


@functools.cache
def _written_dates(cell):
    """The style of `cell`, and its local and UTC time under each order that fits it."""
    found = DATE_AND_TIME.fullmatch(re.sub(r"[^\S\t]+", " ", cell.lower()))
    if not found or re.fullmatch(r"\d{,7}|\d+[. ]\d+|[\d. ]*,[\d., ]*", found["day"]):  # 2020.5 is a price
        return None, {}
    day = re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", found["day"])
    fields = re.findall(r"\d+|[^\d ,./年月日-]+", re.sub(r"(?<=\d)(st|nd|rd|th)\b", "", day))
    layout, numbers = "".join(map(_kind, fields)), [_field(field) for field in fields]
    orders = {"nnY": {"dmy": "dmy", "mdy": "mdy"}, "nnn": {order: order for order in ORDERS}}.get(layout, {})
    if layout == "Mn" and "-" in day:  # Jan-20 is how Excel writes a month
        layout = "MY"
    if layout in LAYOUTS:
        orders = dict.fromkeys(ORDERS, LAYOUTS[layout])
    dates = {}
    for order in set(orders.values()):
        parts = dict(zip(order, numbers, strict=True))
        with contextlib.suppress(ValueError):  # there is no such day
            times = _with_time(datetime(_year(parts["y"]), parts["m"], parts.get("d", 1)), found)
            dates |= {form: times for form in orders if orders[form] == order}
    return ("day" if len(fields) == 3 else "month") if dates else None, dates


def _kind(field):
    if field.isdecimal():
        return "n" if len(field) <= 2 else "Y" if re.fullmatch(r"(1[6-9]|2[01])\d\d", field) else "?"
    return "M" if field[:3] in MONTHS and field.isalpha() else "?"


def _field(field):
    return int(field) if field.isdecimal() else MONTHS.index(field[:3]) + 1 if field[:3] in MONTHS else None


def _year(year):
    """Prices lie in the past, so a year of two digits is next year at the latest."""
    latest = datetime.now().year + 1
    return year if year > 99 else latest - (latest - year) % 100


def _with_time(day, found):
    hour, minute, second, zone_hours, zone_minutes = (
        float(found[name] or 0) for name in ("hour", "minute", "second", "zone_hours", "zone_minutes")
    )
    if found["half"]:
        hour = hour % 12 + 12 * (found["half"] == "pm")
    local = day + timedelta(hours=hour, minutes=minute, seconds=second)
    zone = timedelta(hours=zone_hours, minutes=zone_minutes)
    return local, local + zone if found["sign"] == "-" else local - zone


def _counted_dates(cell):
    """A year, a spreadsheet's count of days, or Unix time in seconds or milliseconds, told apart by their digits."""
    if _kind(cell) == "Y":
        date = datetime(int(cell), 1, 1)
    elif re.fullmatch(r"[1-6]\d{4}([.,]\d+)?", cell):
        date = datetime(1899, 12, 30) + timedelta(seconds=round(86400 * float(cell.replace(",", "."))))
    elif found := re.fullmatch(r"([12]?\d{9})(\d{3})?(\.0*)?", cell):
        date = datetime(1970, 1, 1) + timedelta(seconds=int(found[1]), milliseconds=int(found[2] or 0))
    else:
        return {}
    return dict.fromkeys(ORDERS, (date, date))
