"""Files of prices as people save them give the same series, or a message that names the cause."""

import numpy as np
import pytest

pd = pytest.importorskip("pandas")
read_prices = pytest.importorskip("examples.prices").read_prices

DATES, PRICES = ["2020-01-02", "2020-01-03", "2020-01-13"], [1.5, 1.25, 2.0]
CLEAN = "date,price\n2020-01-02,1.5\n2020-01-03,1.25\n2020-01-13,2\n"


def table(header, row="{},{}", dates=DATES, prices=PRICES):
    """The header, then `row` with each date and price put in."""
    return "\n".join([header, *map(row.format, dates, prices)]) + "\n"


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8", **options):
        (tmp_path / "prices.csv").write_bytes(text.encode(encoding))
        return read_prices(tmp_path / "prices.csv", **options)

    return read


SAME = {
    "clean": CLEAN,
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", ", ").replace("\n", " \n"),
    "decimal commas": "Datum;Kurs\n02.01.2020;1,5\n03.01.2020;1,25\n13.01.2020;2\n",
    "quoted decimal commas": 'date,price\n2020-01-02,"1,5"\n2020-01-03,"1,25"\n2020-01-13,2\n',
    "empty rows and columns": CLEAN.replace("\n", ",\n,,\n\n"),
    "newest first": "date,price\n2020-01-13,2\n2020-01-03,1.25\n2020-01-02,1.5\n",
    "month first": "date,price\n1/2/2020,1.5\n1/3/2020,1.25\n1/13/2020,2\n",
    "month names": "date,price\n02-Jan-2020,1.5\n03-Jan-2020,1.25\n13-Jan-2020,2\n",
    "date last, upper case": "PRICE,DATE\n1.5,2020-01-02\n1.25,2020-01-03\n2,2020-01-13\n",
    "several prices": "Date,Open,Close,Adj Close\n2020-01-02,7,8,1.5\n2020-01-03,7,8,1.25\n2020-01-13,7,8,2\n",
    "no adjusted prices": table("Date,Close,Adj Close", "{},{},"),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "bars": CLEAN.replace(",", "|"),
    "only spaces": CLEAN.replace(",", "  "),
    "title": "My prices\n\n" + CLEAN,
    "title and separators": "Prices,2020\n,\n" + CLEAN,
    "title that is a date": "2020-03-01,\n" + CLEAN,
    "details": "Symbol,ABC\nDate,2020-03-01\nRows,3\n\n" + CLEAN,
    "a date among the details": "Date,2020-03-01\n" + table("when,open,close", "{},7,{}"),
    "details, date last": "Exported,2020-03-01\n" + table("price,date", "{1},{0}") + "Saved,2020-03-02\n",
    "comments": '# From "ABC", daily; 3 rows\n#\n' + CLEAN.replace("1.25\n", "1.25\n# 2020-01-06,9\n"),
    "commented header": "# " + CLEAN,
    "sep=,": "sep=,\n" + CLEAN,
    "sep=;": "sep=;\n" + CLEAN.replace(",", ";"),
    "units": table("Date,Open,Close\nday,USD,USD", "{},7,{}"),
    "groups": table(",Price,\nDate,Open,Close", "{},7,{}"),
    "total": CLEAN + "Total,4.75\n",
    "total in another column": table("id,date,price", "a,{},{}") + "Total,,4.75\n",
    "footnotes": CLEAN + '\nSource: ABC, 2020\n"In dollars,\nas of 2020-03-01"\n',
    "summaries": CLEAN + "Average,1.6\n52-week high,2\n,Highest: 2\n",
    "a column of years": table("year,when,price", "2020,{},{}"),
    "headings": CLEAN.replace("price\n", "price\n2020,\nJanuary 2020,\n").replace("1.25\n", "1.25\ndate,price\n"),
    "no header": CLEAN.partition("\n")[2],
    "repeated row": CLEAN + "2020-01-13,2.0\n2020-01-03,\n",
    "pandas' index": table(",when,ABC", "0,{},{}"),
    "other columns": table("Date,Ticker,ABC,Change,Volume,Notes", "{},ABC,{},0.5%,100,").replace("Change", "Chg %"),
    "yfinance": table("Price,Close,High,Volume\nTicker,ABC,ABC,ABC\nDate,,,", "{},{},9,100"),
    "Nasdaq": table("Date,Close/Last,Open", "{},${},$7", ["01/02/2020", "01/03/2020", "01/13/2020"]),
    "Investing.com": table(
        '"Date","Price","Vol.","Change %"', '"{}","{}","1.2K","-0.5%"', ["Jan 02, 2020", "Jan 03, 2020", "Jan 13, 2020"]
    ),
    "ECB": table('"DATE","TIME PERIOD","Pound/Euro (EXR.D.GBP)"', '"{}","02 Jan 2020","{}"'),
    "Stooq": table("<TICKER>,<DATE>,<TIME>,<OPEN>,<CLOSE>", "ABC,{},000000,7,{}", [20200102, 20200103, 20200113]),
    "a currency": table("Datum;Kurs", "{};{} €").replace(".", ","),
    "a unit in the name": table("Date,Open (USD),Close (USD)", "{},7,USD {}"),
    "a close beside a turnover": table("Date,Open Price,Close Price,Last,Value", "{},7,{},8,9"),
    "a closing price": table("Date,Closing Price,Rate", "{},{},9"),
    "an adjusted closing price": table("Date,ClosePrice,Adj. Closing Price", "{},7,{}"),
    "a weak name with no rival": table("Date,Ticker,Rate,Change,Volume,Flag", "{},ABC,{},0.1,100,"),
    "row numbers": pd.DataFrame({"date": DATES, "price": PRICES}).to_csv(index_label=False),
    "row numbers, date last": pd.DataFrame({"price": PRICES, "date": DATES}).to_csv(index_label=False),
    "row names that are dates": pd.DataFrame({"Close": PRICES, "Open": 7.5}, DATES).to_csv(index_label=False),
    "row names, other names": table("when,ABC", "a,{},{}"),
    "row names and a time": table("Date,Time,Close,Note", "a,{},16:00,{},up"),
    "R's write.table": '"date" "price"\n"1" 2020-01-02 1.5\n"2" 2020-01-03 1.25\n"3" 2020-01-13 2\n',
    "a comma ends each row": table("Day,When,Open,Close", "Mon,{},7,{},"),
    "words beyond the header": table("id,when,price", "a,{},{},USD"),
    "np.savetxt": table("# ABC\n# date open close", "{} 7 {}") + "# 2020-01-14 7 9\n",
    "a column named #": table("# date price", "1 {} {}"),
    "a count beside the prices": table("date,price,trades", "{},{},12"),
    "exponents": table("date,price", "{},{:E}"),
    "days of a spreadsheet": table("date,price", dates=[43832, 43833, 43843]),
    "Unix time": table("time,close", dates=[1577923200, 1578009600, 1578873600]),
    "Unix time in milliseconds": table("time,close", dates=[1577923200000, 1578009600000, 1578873600000]),
}
for units in (",USD/100g", ",EUR/m3", ",1000 USD", "-,US$/1000 cu ft", ",'000"):
    SAME[units] = table("date,price\n" + units)
for form in (
    *("%d-%b-%y", "%d/%m/%y", "%m/%d/%y", "%d.%m.%y", "%Y/%m/%d", "%Y年%m月%d日", "%d%b%Y", '"%A, %B %d, %Y"'),
    *("%m/%d/%Y 12:00:00 AM", "%Y-%m-%dT00:00:00.000Z", "%Y-%m-%d 00:00:00+09:00", "%Y-%m-%d 00:00 -0500"),
    *("%Y-%m-%d+09:00", "%d-%m-%Y", "%a %b %d %Y 00:00:00 GMT+0900 (Japan Standard Time)"),
):
    SAME[form] = table("date,price", dates=[date.strftime(form) for date in pd.to_datetime(DATES)])


@pytest.mark.parametrize("form", SAME)
def test_gives_the_same_series(form, read):
    prices = read(SAME[form])
    assert prices.tolist() == PRICES and prices.index.tolist() == pd.to_datetime(DATES).tolist()


def test_iso_dates_are_never_ambiguous(read):
    assert read("date,price\n2020-02-01,2\n2020-01-03,1\n").index.month.tolist() == [1, 2]


@pytest.mark.parametrize("gap", [".", "-", "ND", "#N/A Invalid Security", *sorted(pd.io.parsers.readers.STR_NA_VALUES)])
def test_a_missing_price_stays_missing(gap, read):
    np.testing.assert_array_equal(read(CLEAN.replace("1.25", gap) + "2020-01-14,3"), [1.5, np.nan, 2, 3])


@pytest.mark.parametrize(
    "written", ["1,112.50", "$1,112.50", "1.112,50", "1 112,5", "1\u202f112,5", "1'112.50", "1’112.50", "1112,5"]
)
@pytest.mark.parametrize("separator", ",;")
def test_thousands_are_separated_in_any_way(written, separator, read):
    row = f'{{}}{separator}"{{}}"'
    prices = [written, written.replace("112", "113"), "$998" if "$" in written else "998"]
    assert read(table(f"date{separator}price", row, prices=prices)).tolist() == [1112.5, 1113.5, 998]


def test_three_decimals_after_a_point_are_decimals(read):
    assert read(table("date,price", prices=["1.125", "1.250", "2.000"])).tolist() == [1.125, 1.25, 2]


def test_zoned_dates_keep_their_day_across_summer_time(read):
    prices = read(table("date,price", dates=["2020-03-27 00:00:00+01:00", "2020-03-30 00:00:00+02:00"]))
    assert prices.index.tolist() == [pd.Timestamp("2020-03-27"), pd.Timestamp("2020-03-30")]


def test_the_hour_that_is_repeated_in_autumn_stays_in_order(read):
    dates = ["2020-11-01 01:00-04:00", "2020-11-01 01:30-04:00", "2020-11-01 01:00-05:00"]
    assert read(table("date,price", dates=dates)).tolist() == PRICES


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (["12-Jan-15", "13-Jan-15"], ["2015-01-12", "2015-01-13"]),
        (["12/31/62", "1/3/00"], ["1962-12-31", "2000-01-03"]),
        (["2019-12", "2020-01"], ["2019-12-01", "2020-01-01"]),
        (["Dec 2019", "Jan 2020"], ["2019-12-01", "2020-01-01"]),
        (["Dec-19", "Jan-20"], ["2019-12-01", "2020-01-01"]),
        (["2019", "2020"], ["2019-01-01", "2020-01-01"]),
        (["1/13/2020 11:00 AM", "1/13/2020 1:00 PM"], ["2020-01-13 11:00", "2020-01-13 13:00"]),
    ],
)
def test_dates(written, meant, read):
    assert read(table("date,price", dates=written)).index.tolist() == pd.to_datetime(meant).tolist()


TICKERS = table("Price,Close,Close,Open,Open\nTicker,ABC,XYZ,ABC,XYZ\nDate,,,,", "{},7,{},8,9")


@pytest.mark.parametrize(("column", "prices"), [("xyz", PRICES), ("3", PRICES), ("ABC", [7, 7, 7])])
def test_a_column_is_chosen_by_any_of_its_names_or_its_number(column, prices, read):
    assert read(TICKERS, column=column).tolist() == prices
    assert read(SAME["several prices"], column="open").tolist() == [7, 7, 7]


def test_options_settle_what_is_ambiguous(read):
    text = table("date;price", "{};{}", ["01/02/03", "01/02/04"], ["1,234", "1,250"])
    for dates, first in (("dmy", "2003-02-01"), ("mdy", "2003-01-02"), ("ymd", "2001-02-03")):
        assert read(text, dates=dates, decimal="point").index[0] == pd.Timestamp(first)
    assert read(text, dates="dmy", decimal="point").tolist() == [1234, 1250]
    assert read(text, dates="dmy", decimal="comma").tolist() == [1.234, 1.25]
    with pytest.raises(ValueError, match="line 4, '1/13/2020' does not fit --dates dmy"):
        read(SAME["month first"], dates="dmy")


def test_whole_prices_beside_small_numbers(read):
    whole = [1113, 1114, 1115]
    assert read(table("date,price,note", "{},{},90", prices=whole), column="price").tolist() == whole
    assert read(table("date;price;note", "{};{};90", prices=whole)).tolist() == whole
    assert read(table("date,price,volume", "{},{},900", prices=whole)).tolist() == whole
    numbered = pd.DataFrame({"price": whole, "date": DATES, "open": 7}).to_csv(index_label=False)
    assert read(numbered).tolist() == read(numbered, column="price").tolist() == whole


REFUSED = {
    "a weak name and a rival": (table("Date,Gold,Value", "{},{},9"), "2 'Gold', 3 'Value', with --column"),
    "two weak names": (table("Date,Last,Rate", "{},{},9"), "2 'Last', 3 'Rate', with --column"),
    "a decimal comma in every row": (table("when,price", "{},1113,90"), "line 2 has more fields"),
    "a decimal comma before the date": (table("price,date", "1113,90,{}"), "line 2 has more fields"),
    "a thousands comma before the date": (table("price,date", "1,11{1},{0}"), "line 2 has more fields"),
    "a decimal comma after an id": (table("id,when,price", "a,{},1113,90"), "line 2 has more fields"),
    "an unnamed last column": (table("when,price", "{},{},7.5"), "line 2 has more fields.*every column a name"),
    "decimals in an unnamed column": (table("date,price,", "{},1113,90"), "line 2, '1113,90'.*comma.*--column 2"),
    "decimals in a named column": (table("date,price,source", "{},1113,90"), "'1113,90'.*unquoted decimal comma"),
    "decimals among notes": (table("date,price,note", "{},{},").replace("1.25,", "1,0845"), "line 3, '1,0845'"),
    "thousands in an unnamed column": (table("date,price,", "{},1,11{}"), "'1,111.5'.*thousands comma"),
    "a date in three columns": ("year,month,day,price\n2020,1,2,1.5\n2020,1,3,2\n", "the day has a column of its own"),
    "a date in two columns": ("Year,Month,ABC\n2020,1,1.5\n2020,2,2\n", "the month has a column of its own"),
    "missing first date": (CLEAN.replace("2020-01-02", ""), "line 2 has a price, but '' is no date"),
    "unquoted decimal commas": (CLEAN.replace(".", ","), "line 2 has more fields.*commas in prices"),
    "unquoted thousands": (table("Date,Close,Volume", "{},1,11{},100"), "line 2 has more fields"),
    "open quote": (table("date,price,notes", "{},{},").replace("1.25,", '1.25,"up'), "line 3 opens a quote"),
    "no dates": ("price\n1.5\n1.25\n", "no row has a date and a price"),
    "no prices": ("date\n2020-01-02\n2020-01-03\n", "no row has a date and a price"),
    "prices like a spreadsheet's days": ("open,close\n43832,43833\n43834,43835\n", "no row has a date"),
    "unknown prices": (table("date,bid,ask", "{},{},2"), "2 'bid', 3 'ask', with --column"),
    "two columns of one name": (TICKERS, "2 'Close', 3 'Close'.*--column NUMBER"),
    "empty prices": (table("date,price", "{},"), "column 'price' is empty"),
    "empty prices beside others": (table("Date,Open,Close", "{},{},."), "column 'Close' is empty"),
    "empty prices beside a volume": (table("date,ABC,volume", "{},,{}"), "column 'ABC' is empty"),
    "header alone": ("date,price\n", "a header, but no rows"),
    "title and header alone": ("Rates\nobservation_date,DGS10\n", "a header, but no rows"),
    "zero": (CLEAN.replace("1.25", "0"), "line 3.*holds '0'"),
    "negative": (CLEAN.replace("1.25", "-1.25"), "holds '-1.25'"),
    "negative, in brackets": (table("date,price", "{},({})"), r"holds '\(1.5\)'"),
    "another unit": (CLEAN.replace("1.5", "1.5K"), "line 2.*holds '1.5K'"),
    "an error of a spreadsheet": (CLEAN.replace(",2\n", ",#REF!\n"), "line 4.*holds '#REF!'"),
    "both decimal marks": (CLEAN.replace("1.25", '"1,25"'), "line 3.*holds '1,25'"),
    "ambiguous comma": ('date,price\n2020-01-02,998\n2020-01-03,"1,002"\n', "line 3, '1,002'.*--decimal point"),
    "thousands points": ("date;price\n2020-01-02;998\n2020-01-03;1.002\n", "1.002 on line 3.*--decimal comma"),
    "ambiguous dates": (
        "date,price\n01/02/2020,1\n01/03/2020,2\n",
        "line 2, in '01/02/2020'.*--dates dmy.*--dates mdy",
    ),
    "a short year first": (CLEAN.replace("2020", "20"), "line 2, in '20-01-02'.*--dates ymd"),
    "one ambiguous date": (CLEAN.replace("2020-01-03", "3/1/2020"), "line 3, in '3/1/2020'"),
    "both orders": ("date,price\n13/01/2020,1\n01/14/2020,2\n", "line 3, '01/14/2020' does not fit"),
    "missing date": (CLEAN.replace("2020-01-03", ""), "line 3 has a price, but '' is no date"),
    "a word for a date": (CLEAN.replace("2020-01-03", "ditto"), "line 3 has a price, but 'ditto'"),
    "impossible last date": (CLEAN.replace("01-13", "02-30"), "line 4 has a price, but '2020-02-30'"),
    "mistyped first date": (CLEAN.replace("01-02", "01-0x"), "line 2 has a price, but '2020-01-0x'"),
    "mistyped date, no header": ("2020-01-32,1\n2020-02-03,2\n2020-02-04,3\n", "line 1 has a price"),
    "repeated date": (CLEAN.replace("01-03", "01-02"), "2020-01-02.* more than one price, on lines 2 and 3"),
    "one price": ("date,price\n2020-01-02,1\n", "two prices"),
    "no two prices in a row": ("date,price\n2020-01-02,1\n2020-01-03,\n2020-01-06,1\n", "two prices"),
    "empty": ("", "it is empty"),
}


@pytest.mark.parametrize("form", REFUSED)
def test_is_refused_with_the_cause_and_the_layout(form, read):
    text, cause = REFUSED[form]
    with pytest.raises(ValueError, match=f"(?s){cause}.*date,price"):
        read(text)


def test_another_encoding_is_refused(read):
    with pytest.raises(ValueError, match="UTF-8"):
        read(CLEAN, encoding="utf-16")
