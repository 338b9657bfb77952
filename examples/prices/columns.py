"""Matches the header's names to the columns, and finds the prices among them. Rows are keyed by line."""

import re
from itertools import pairwise

from .cells import is_gap, is_number, is_split_number

DATE_NAMES = ("date", "datetime", "timestamp", "observation date", "datum", "fecha", "data", "time", "day", "year")
DATE_PARTS = ("quarter", "month", "week", "day")
CLOSE = r"clos(e|ing)( ?(price|rate|value)|/last)?"
PRICE_NAMES = (rf"adj(usted)? ?{CLOSE}", CLOSE, "price", "obs value")  # the best first
WEAK_NAMES = "rate|last|value"  # these may as well be an exchange rate or a turnover
NOTES = "notes?|comments?"
NOT_PRICES = rf"vol(ume)?|change|{NOTES}|.*%.*"


def cells_of(rows, at):
    return {line: row[at] if at < len(row) else "" for line, row in rows.items()}


def date_rank(name):
    """How surely this names the dates: 0 for not at all."""
    return len(DATE_NAMES) - DATE_NAMES.index(_key(name)) if _key(name) in DATE_NAMES else 0


def is_price_name(name):
    return _is_named(name, *PRICE_NAMES, WEAK_NAMES)


def lacks_first_name(header, data, date_at, separator):
    """Whether each row begins with a name that has no cell in the header, as R and pandas can write them."""
    if not data or any(len(row) != len(header) + 1 for row in data.values()):
        return False
    over = [*header, ""][date_at]
    if _dates_are_late(header, date_at):
        suspects = range(date_at)
    elif date_rank(over) or not any(is_number(row[-1]) for row in data.values()):
        return False
    elif date_at or is_price_name(over) or _is_named(over, "open|high|low"):
        suspects = range(len(header) + 1)
    else:
        return False
    # The extra field may instead be half of a number, though not of a date or of the rows' count.
    counted = any(all(row[0] == str(n) for n, row in enumerate(data.values(), first)) for first in (0, 1))
    pairs = [(a, b) for a, b in pairwise(suspects) if date_at not in (a, b) and (a or not counted)]
    return not all(any(is_split_number(row[a], separator, row[b]) for a, b in pairs) for row in data.values())


def check_fields(header, data, date_at):
    """Refuses rows that outrun the header, and dates that need another column to tell them apart."""
    last = max(at for at, name in [*enumerate(header), (date_at, "date")] if name)
    late = _dates_are_late(header, min(date_at, len(header)))
    for line, row in data.items():
        if len(row) > len(header) and (late or any(map(is_number, row[last + 1 :]))):
            raise ValueError(
                f"line {line} has more fields than the header. Put quotes round any commas in prices, "
                "and give every column a name."
            )
    dates = cells_of(data, date_at).values()
    for at, name in enumerate(header):
        parts = cells_of(data, at).values()
        if _key(name) in DATE_PARTS and len(set(zip(dates, parts, strict=True))) > len(set(dates)):
            raise ValueError(f"the {_key(name)} has a column of its own. Write year-month-day in one column.")


def price_column(header, above, data, date_at, wanted):
    """The column of the prices. `wanted` is the user's name or number for it, if any."""
    cells = {at: cells_of(data, at).values() for at in range(len(header)) if at != date_at}
    named = [at for at in cells if header[at]]
    empty = {at for at in cells if all(map(is_gap, cells[at]))}

    if wanted:  # any row above may name a column, as the tickers do in a file of yfinance's
        names = {at: [str(at + 1), header[at], *cells_of(above, at).values()] for at in cells}
        fitting = [at for at in cells if wanted.strip().lower() in map(str.lower, names[at])]
    else:
        fitting = [at for at in named if not _is_named(header[at], NOT_PRICES)]
        fitting = [at for at in fitting if at in empty or any(map(is_number, cells[at]))] or fitting or named
    usual = [[at for at in fitting if _is_named(header[at], name)] for name in PRICE_NAMES]
    usual.append([at for at in fitting if _is_named(header[at], WEAK_NAMES) and empty.issuperset({*fitting} - {at})])
    fitting = min(filter(None, usual), key=empty.issuperset, default=fitting)  # the first that has prices
    if len(fitting) != 1:
        columns = ", ".join(f"{at + 1} {header[at]!r}" for at in cells if header[at] or at not in empty)
        raise ValueError(f"choose the prices among the columns {columns}, with --column NAME or --column NUMBER.")
    if fitting[0] in empty:
        raise ValueError(f"column {header[fitting[0]]!r} is empty. Fill in its prices, or pass another with --column.")
    return fitting[0]


def check_commas(header, data, price_at):
    """An unquoted comma in a price puts its last digits in the next column, if the header has one to spare."""
    prices = cells_of(data, price_at)
    ends = {line: cell for line, cell in cells_of(data, price_at + 1).items() if not is_gap(cell)}
    split = [line for line in ends if is_split_number(prices[line], ",", ends[line])]
    spare = _is_named([*header, ""][price_at + 1], "", NOTES)
    if split and (spare or (len(split) == len(ends) and all(re.fullmatch(r"\d\d?", end) for end in ends.values()))):
        line = split[0]
        raise ValueError(
            f"on line {line}, '{prices[line]},{ends[line]}' may be one price with an unquoted decimal comma or "
            f"thousands comma. Put quotes round such prices or, if it is {prices[line]}, pass --column {price_at + 1}."
        )


def _dates_are_late(header, date_at):
    """Whether the dates lie one place after their name, so that an extra field comes before them."""
    before, over = ["", *header, ""][date_at : date_at + 2]
    return date_rank(before) > max(date_rank(over), date_rank("time"))  # "time", "day" and "year" often name a part


def _is_named(name, *patterns):
    return any(re.fullmatch(pattern, _key(name)) for pattern in patterns)


def _key(name):
    """A column's name without its case, unit and punctuation: "<CLOSE>" and "Close (USD)" are both "close"."""
    return " ".join(re.sub(r"\([^%]*\)|\[[^%]*\]|[<>*#._]", " ", name).lower().split())
