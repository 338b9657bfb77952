"""Reads dated prices from a CSV file, and refuses what could be read in two ways.

The data are the rows that have a date. A row above them names the columns, and any other row is a note.
"""

import csv
import io
import re
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pandas as pd

from .cells import date_style, is_gap, is_number, read_dates, read_numbers, unit
from .columns import cells_of, check_commas, check_fields, date_rank, is_price_name, lacks_first_name, price_column

LAYOUT = """The file should be UTF-8 text, with a column of dates and one of prices:

    date,price
    2020-01-02,0.8483
    2020-01-03,0.8512"""
COMMENT_OR_TOTAL = re.compile(r"#(?!#+$|[A-Z/]+!?$)|(?i:.*total)")  # ##### and #REF! are a spreadsheet's errors
LIKE_A_DATE = re.compile(r"^\d+\D+\d|^\w+ \d+, \d|^\d{5}|^#[#A-Z]")
SAMPLE = 1000  # the lines in which the separator and the dates are looked for
LARGEST_JUMP = 100  # a thousands separator read as a decimal mark makes one of about 1,000


def read_prices(path, column=None, dates=None, decimal=None):
    """A Series of prices, oldest first and NaN where one is missing. Raises ValueError.

    `column` is the prices' name or number; `dates` is "dmy", "mdy" or "ymd"; `decimal` is "point" or "comma".
    """
    try:
        rows, separator, date_at, style = _read_rows(Path(path).read_text("utf-8-sig"))
        above, header_line, data = _split(rows, date_at, style)
        if header_line and lacks_first_name(above[header_line], data, date_at, separator):
            above[header_line] = ["", *above[header_line]]
        header = above.get(header_line) or [f"column {at + 1}" for at in range(max(map(len, data.values()), default=0))]
        check_fields(header, data, date_at)
        price_at = price_column(header, above, data, date_at, column)
        if separator == "," and not column:
            check_commas(header, data, price_at)
        _check_notes({line: rows[line] for line in rows if line > header_line}, data, date_at, price_at)
        prices = read_numbers(cells_of(data, price_at), header[price_at], decimal)
        return _series(list(data), read_dates(cells_of(data, date_at), dates), prices).rename(header[price_at])
    except UnicodeDecodeError:
        raise ValueError(f'Cannot read {path}: it is not UTF-8 text. Save it as "CSV UTF-8".\n\n{LAYOUT}') from None
    except (OSError, ValueError, csv.Error) as error:
        raise ValueError(f"Cannot read {path}: {error}\n\n{LAYOUT}") from None


def _read_rows(text):
    """The rows, the separator that sets the most dates apart, and the column and style of those dates."""
    sample = "\n".join(text.split("\n")[:SAMPLE])
    found = {separator: _date_column(_rows(sample, separator)) for separator in ",;\t| "}
    separator = max(found, key=lambda each: found[each][0] / (2 if each == " " else 1))  # titles have spaces too
    rows, (count, date_at, style) = _rows(text, separator), found[separator]
    if not rows:
        raise ValueError("it is empty.")
    if not count:
        lines = list(rows)
        if any(map(date_rank, rows[lines[-1]])) or not re.search(r"\n.*\d", text.strip()):
            raise ValueError("it has a header, but no rows of data below it.")
        line = lines[len(lines) // 2]
        raise ValueError(
            f"no row has a date and a price, each in its own column. Line {line} holds {rows[line]}. "
            "Write dates as year-month-day or, if they are plain numbers, name their column 'date'."
        )
    for line, row in rows.items():
        swallowed = "\n".join(cell.partition("\n")[2] for cell in row if "\n" in cell)
        if swallowed and _date_column(_rows(swallowed, separator))[0]:
            raise ValueError(f"line {line} opens a quote that runs on into other rows. Close it, or remove it.")
    return rows, separator, date_at, style


def _rows(text, separator):
    """The rows that are not empty, by the line on which each begins."""
    reader, rows, line = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True), {}, 1
    for row in reader:
        if separator == " " and row[:1] == ["#"]:  # a comment's mark, as np.savetxt puts before a header, is no field
            row = [" ".join(row[:2]), *row[2:]]
        if any(cells := [cell.strip() for cell in row]):
            rows[line] = cells
        line = reader.line_num + 1
    return rows


def _date_column(rows):
    """How many dates there are, their column and their style. A plain number is a date only below a date's name."""
    counts, ranks = Counter(), defaultdict(int)
    for row in rows.values():
        for at, cell in enumerate(row if len(row) > 1 else []):
            if (style := date_style(cell)) and (style != "number" or ranks[at]):
                counts[at, style] += 1
            else:
                ranks[at] = max(ranks[at], date_rank(cell))

    def likeness(found):
        at, style = found
        return max(ranks[at], 1), counts[found], style == "day"  # "year", of rank 1, gives way to whole dates

    best = max(counts, key=likeness, default=(0, None))
    return counts[best], *best


def _split(rows, date_at, style):
    """The rows above the data, the line of the header among them (0 for none), and the data."""
    dates = cells_of(rows, date_at)
    others = {line: row[:date_at] + row[date_at + 1 :] for line, row in rows.items()}
    dated = [line for line in rows if date_style(dates[line]) == style and not rows[line][0].startswith("# ")]
    priced = [line for line in dated if re.search(r"\d", "".join(others[line]))] or dated or [0]
    # Beyond the first and last price, a date after a word is a note, such as "Exported,2024-03-01".
    dated = {line for line in dated if priced[0] <= line <= priced[-1] or all(map(is_gap, rows[line][:date_at]))}
    above = {line: row for line, row in rows.items() if line < priced[0] and line not in dated}

    def likeness(line):
        return date_rank(dates[line]) > 0, any(map(is_price_name, others[line])), bool(dates[line]), line

    def may_be_header(line):
        mistyped = LIKE_A_DATE.search(dates[line]) and any(map(is_number, others[line]))
        return any(others[line]) and date_style(others[line][0]) != "day" and not mistyped

    header_line = max(filter(may_be_header, above), key=likeness, default=0)
    return above, header_line, {line: rows[line] for line in sorted(dated) if line > header_line}


def _check_notes(rows, data, date_at, price_at):
    """A price whose date is missing or mistyped must not pass for a note, as a total, a comment or a unit does."""
    dates, prices = cells_of(rows, date_at), cells_of(rows, price_at)
    priced = [line for line in data if not is_gap(prices[line])]
    for line, row in rows.items():
        if line in data or not is_number(prices[line]) or COMMENT_OR_TOTAL.match(next(filter(None, row))):
            continue
        undated = is_gap(dates[line]) and unit(prices[line]) == unit(prices[priced[0]])  # "1000 USD" may be a unit
        if priced[0] < line < priced[-1] or undated or LIKE_A_DATE.search(dates[line]):
            raise ValueError(f"line {line} has a price, but {dates[line]!r} is no date. Write it as the others are.")


def _series(lines, dates, prices):
    """The prices in the order of time, under their local dates. A row that only repeats another is dropped."""
    table = pd.DataFrame(dates, columns=["local", "instant"]).assign(line=lines, price=prices)
    table = table.sort_values(["instant", "price"]).drop_duplicates(["instant", "price"])
    table = table[table.price.notna() | ~table.instant.duplicated()]
    if len(twice := table[table.instant.duplicated(keep=False)]):
        first, second = sorted(twice.line.iloc[:2])
        raise ValueError(f"{twice.local.iloc[0]} has more than one price, on lines {first} and {second}. Keep one.")
    if not table.price.diff().count():
        raise ValueError("a return needs two prices in a row.")
    jumps = np.log(table.price.dropna()).diff().abs()
    if jumps.max() > np.log(LARGEST_JUMP):
        row = table.loc[jumps.idxmax()]
        raise ValueError(
            f"the price changes more than {LARGEST_JUMP}-fold, to {row.price} on line {row.line}. Check that row. "
            "If points separate thousands, pass --decimal comma."
        )
    return pd.Series(table.price.to_numpy(), pd.DatetimeIndex(table.local.to_numpy()))
