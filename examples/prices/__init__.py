"""Reads dated prices from a CSV file, and refuses what could be read in two ways."""

import csv
import re
import warnings

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

LAYOUT = """The file should be UTF-8 text, with no title above its header, and a column each of dates and of prices:

    date,price
    2020-01-02,0.8483
    2020-01-03,0.8512"""
DATE_NAMES = ("date", "datetime", "timestamp", "time", "day")
PRICE_NAMES = ("adj close", "close", "price", "rate")
LARGEST_JUMP = 100  # a thousands separator read as a decimal mark makes one of about 1,000


def read_prices(path, column=None):
    """A Series of prices, oldest first and NaN where one is missing. Raises ValueError."""
    try:
        table = _read_table(path)
        dates = table.pop(_named(table, DATE_NAMES) or table.columns[0])
        prices = _prices(table[_price_column(table, column)])
        prices = prices.set_axis(_dates(dates)).sort_index()
        _check_series(prices)
    except (OSError, ValueError, csv.Error) as error:
        raise ValueError(f"Cannot read {path}: {error}\n\n{LAYOUT}") from None
    return prices


def _read_table(path):
    """The cells as text, without empty rows and columns."""
    table = pd.read_csv(path, sep=None, engine="python", dtype=str, encoding="utf-8-sig", skipinitialspace=True)
    if not isinstance(table.index, pd.RangeIndex):
        raise ValueError(
            "its rows have more fields than its first line. Remove any title above the header, and commas in prices."
        )
    table = table.apply(lambda cells: cells.str.strip()).replace("", None).rename(columns=str.strip)
    table = table.dropna(how="all").dropna(how="all", axis=1)
    if len(table.columns) < 2 or table.columns.has_duplicates:
        raise ValueError("its first line must name a column of dates and one of prices. Remove any title above it.")
    return table


def _named(table, names):
    """The column that has the first of these names, in any letter case."""
    return next((column for name in names for column in table if column.lower() == name.lower()), None)


def _price_column(table, wanted):
    name = _named(table, [wanted] if wanted else [*PRICE_NAMES, *(table if len(table.columns) == 1 else [])])
    if name is None or (f"{name}.1" in table and not wanted):  # pandas numbers a name that repeats
        raise ValueError(f"choose the prices among the columns {list(table)}, with --column NAME.")
    if name.replace(".", "").replace(",", "").isdecimal() and not wanted:
        raise ValueError(f"its first line holds the number {name}, where the name of the prices should be.")
    return name


def _prices(cells):
    # Commas are decimal marks if there are no points. Were they all thousands, the returns would be the same.
    text = cells if cells.str.contains(".", regex=False).any() else cells.str.replace(",", ".")
    prices = pd.to_numeric(text, errors="coerce").astype(float)
    wrong = cells.notna() & ~(np.isfinite(prices) & (prices > 0))
    if wrong.any():
        raise ValueError(
            f"column {cells.name!r} holds {cells[wrong].iloc[0]!r}, which is not a plain positive number. "
            "Remove any title, thousands separators and currency signs, and leave a missing price empty."
        )
    return prices


def _dates(cells):
    if cells.isna().any():
        raise ValueError(f"row {cells.isna().idxmax() + 1} below the header has no date in column {cells.name!r}.")
    with warnings.catch_warnings(action="ignore"):  # pandas warns where only one order of day and month fits
        guesses = {guess_datetime_format(cells.iloc[0], dayfirst=first) for first in (False, True)}
    forms = sorted(form for form in guesses if form and not re.match("%Y.?%d", form))
    readings = [pd.to_datetime(cells, format=form, errors="coerce", utc=True) for form in forms]
    complete = [dates for dates in readings if dates.notna().all()]
    if not complete:
        unread = max((dates.isna().idxmax() for dates in readings), default=cells.index[0])
        raise ValueError(f"column {cells.name!r} holds {cells[unread]!r}. Write every date as year-month-day.")
    if (differ := complete[0] != complete[-1]).any():
        raise ValueError(f"in {cells[differ].iloc[0]!r} the day or the month may be first. Write year-month-day.")
    return pd.DatetimeIndex(complete[0]).tz_localize(None)


def _check_series(prices):
    if prices.index.has_duplicates:
        raise ValueError(f"{prices.index[prices.index.duplicated()][0]} has more than one price. Keep one series.")
    if not prices.diff().count():
        raise ValueError("a return needs two prices in a row.")
    jumps = np.log(prices.dropna()).diff().abs()
    if jumps.max() > np.log(LARGEST_JUMP):
        raise ValueError(
            f"the price changes more than {LARGEST_JUMP}-fold on {jumps.idxmax().date()}. "
            "Check that row, and remove thousands separators."
        )
