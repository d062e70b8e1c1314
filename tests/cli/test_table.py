"""CSV files as people save them."""

import numpy as np
import pytest

from jax_bptt.cli import table
from jax_bptt.cli.table import read_table

CLEAN = "Débit,Temp °C\n1.5,-20\n0.25,1234.5\n-3,2e-3\n"
NAMES, VALUES = ["Débit", "Temp °C"], [[1.5, -20], [0.25, 1234.5], [-3, 0.002]]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def read(tmp_path):
    def read(content, *arguments, **options):
        (tmp_path / "data.csv").write_bytes(
            content if isinstance(content, bytes) else content.encode()
        )
        return read_table(tmp_path / "data.csv", *(arguments or [NAMES]), **options)

    return read


FORMS = {
    "clean": CLEAN,
    "decimal commas": GERMAN,
    "tabs": CLEAN.replace(",", "\t"),
    "tabs and decimal commas": GERMAN.replace(";", "\t"),
    "quoted decimal commas": 'Débit,Temp °C\n"1,5",-20\n"0,25","1234,5"\n-3,2e-3',
    "thousands": GERMAN.replace("1234", "1.234"),
    "thousands by spaces": GERMAN.replace("1234", "1\u00a0234").replace("-3", "\u22123", 1),
    "utf-8 mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "windows": GERMAN.replace("\n", "\r\n").encode("cp1252"),
    "doubled returns": CLEAN.replace("\n", "\r\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "titles": 'sep=;\nRig "7, run 3\n\nChannels:,Débit,Temp °C\nRate;100\n' + GERMAN,
    "units": CLEAN.replace("C\n", "C\nm³/h,°C\n\n"),
    "trailing": CLEAN.replace("\n", ",,\n") + ",,,\n\n \n",
    "text": 'When,Débit,Note,Temp °C\n1/2/24,1.5,"a, ""b""",-20\n,0.25,,1234.5\nx,-3,y,2e-3\n',
    "case and spaces": CLEAN.replace("Débit,Temp °C", " DÉBIT , temp  °c ").replace("5,", "5 , "),
    "numpy": "# " + CLEAN + "\0\0",
    "two units rows": CLEAN.replace("C\n", "C\n1,°C\nAvg,Smp\n"),
    "long note": 'Débit,Temp °C,Note\n1.5,-20,"two\nlines"\n0.25,1234.5,\n-3,2e-3,\n',
    "summaries": "Débit,Temp °C,n\n" + CLEAN[14:] + "-3,-20,Min\n2,9,Max\n",
    "totals": "Row,Débit,Temp °C\n1,1.5,-20\n2,0.25,1234.5\n3,-3,2e-3\n\nTotal,-1.25,1214.5\n",
}


@pytest.mark.parametrize("form", FORMS)
def test_the_same_numbers(read, form):
    assert read(FORMS[form]).values.tolist() == VALUES


def test_missing_values_blank_rows_and_optional_columns(read):
    found = read("u;y\n1;\n-200,0;NaN\n\n4;-200\n", ["U"], ["y", "z"], missing="-200")
    assert np.nan_to_num(found.values, nan=9).tolist() == [
        [1, 9, 9],
        [9, 9, 9],
        [9, 9, 9],
        [4, 9, 9],
    ]
    assert found.names == ("u", "y", "z")


def test_a_first_row_of_nan_is_data_and_not_units(read):
    assert len(read("u,y\nNaN,\n1,2\n", ["u", "y"]).values) == 2


def test_a_word_such_as_max_in_the_data_is_not_a_summary_and_old_mac_gaps_stay(read):
    found = read("u,mode\r1,max\r2,off\r\r3,max\r", ["u"])
    assert np.nan_to_num(found.values).ravel().tolist() == [1, 2, 0, 3]


def test_rows_count_from_zero_and_others_need_not_be_numbers(read):
    found = read("u\n0\n1,5\n2\noops\n", ["u"], rows=slice(1, 3))
    assert (found.first_row, found.values.tolist()) == (1, [[1.5], [2]])


def test_the_decimal_mark_comes_from_other_cells_or_the_option(read):
    assert read("u;y\n1,234;0,5\n", ["u", "y"]).values.tolist() == [[1.234, 0.5]]
    assert read("u;y\n1,234;5\n", ["u"], decimal=".").values.tolist() == [[1234]]
    assert read("u,y\n1.234,5\n", ["u"]).values.tolist() == [[1.234]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Log\ntime,flow,y\n1,2,3\n", "no column 'u'. The names found are 'time', 'flow', 'y'"),
        ("u,y\n1,2\n3,x4\n", r"line 3 \(data row 1\), column 'y': 'x4' is not a number"),
        ("u,y\n1,inf\n", "'inf' is not a number"),
        ("u,y\n1,1e999\n", "too large"),
        ("u;y\n1,234;5\n", "'1,234' may be a fraction or may be thousands"),
        ("u;y\n1.234;0,5\n", "'1.234' may be a fraction or may be thousands"),
        ("u;y\n0,5;1\n0,7;1\n0.5;1\n", "'0.5' is not a number with a decimal comma"),
        ("u,y\n1,5,2,5\n", "line 2 has more cells"),
        ("u,y,u\n1,2,3\n", "Columns 1 and 3 are both named"),
        ('u,y\n1,2\n"3,4\n', "EOF inside string"),
        ('u,y,n\n1,2,"start\n3,4,\n5,6,"stop\n7,8,\n', "line 2 opens a quote"),
        ("u,y,n\n999,2,\n1,000,3,\n", "line 3 has more cells"),
        ("u,y\n1,2,,7\n", "line 2 has more cells"),
        ("u,y\n" + "1,2\n" * 12 + "12,24\n", "holds the sums.*--rows 0:12"),
        ("u,y\n", "0 data rows"),
        ("", "is empty"),
        (bytes(range(256)) * 9, "not a text file"),
    ],
)
def test_refusals_name_the_cause(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content, ["u", "y"])


@pytest.mark.parametrize("limit", ["MOST_ROWS", "MOST_BYTES"])
def test_size_limits(read, monkeypatch, limit):
    monkeypatch.setattr(table, limit, 100)
    with pytest.raises(ValueError, match="past the limit"):
        read("u\n" + "1\n" * 1000, ["u"])


def test_air_quality_as_published(data):
    found = read_table(data / "air_quality.csv", ["CO(GT)", "T"], missing="-200")
    assert found.values.shape == (9357, 2)
    assert found.values[0].tolist() == [2.6, 13.6]
    assert np.isnan(found.values).sum(0).tolist() == [1683, 366]


@pytest.mark.parametrize(
    ("names", "stamps", "expected"),
    [
        ("t", "0,5|1|2", [0.5, 1]),
        ("Time [ms]", "10||30|40", [np.nan, np.nan, 10]),
        ("time", "23:59|00:00|00:02", [60, 120]),
        ("timestamp", "2024-01-02T10:00:00Z|2024-01-02T10:00:01Z|2024-01-02T10:00:03Z", [1, 2]),
        ("Date;Time", "01/02/2024;23:58:00|01/02/2024;23:59:00|02/02/2024;00:00:00", [60, 60]),
        ("Date;Time", "02/01/2024;23:58:00|02/01/2024;23:59:00|02/02/2024;00:00:00", [60, 60]),
        ("Datum", "30.01.2024|31.01.2024|02.02.2024", [86_400, 172_800]),
        ("Date;Time", "2024-01-13;22:00|2024-01-13;23:00|2024-01-15;00:00", [3600, 90_000]),
        ("date", "20240130|20240131|20240201", [86_400, 86_400]),
        ("time", "100058|100059|100100", [1, 1]),
        ("time", "990|1,000|1,010", [10, 10]),
        ("time", "12:59:59 PM|1:00:00 PM|1:00:01 PM", [1, 1]),
        ("time", "10:00:00,5|10:00:01,0|10:00:01,5", [0.5, 0.5]),
        ("Time;Date", "11:59 PM;3/4/24|12:00 AM;3/5/24|12:02 AM;3/5/24", [60, 120]),
        ("Elapsed Time", "59:59.5|00:00.0|00:00.5", [0.5, 0.5]),
        ("date", "30 Jan 2024|31 Jan 2024|02 Feb 2024", [86_400, 172_800]),
        ("time", "2024-01-02|2024-01-02 00:00:00.5|2024-01-02 00:00:01", [0.5, 0.5]),
        ("time", "2024-10-26 23:00 CEST|2024-10-27 05:00 CET|2024-10-27 11:00 CET", [21_600] * 2),
        ("elapsed", "23:00:00|24:00:00|26:00:00", [3600, 7200]),
        ("millis", "10|20|40", [10, 20]),
        ("", "2024-01-02|2024-01-03|2024-01-05", [86_400, 172_800]),
        ("t", "0|1|2|3|4|5|6|7|9|end", [*[1] * 7, 2, np.nan]),
        ("level", "1|2|4", None),
        ("Ts", "3|2|1", None),
        ("T", "3|2|1", None),
        ("time", "3|9|1|5", None),
        ("time", "early|late|later", None),
    ],
)
def test_time_stamps(read, names, stamps, expected):
    times = read(f"{names};u\n" + "".join(f"{x};7\n" for x in stamps.split("|")), ["u"]).times
    np.testing.assert_equal(times if times is None else np.diff(times), expected)


def test_the_unit_of_the_stamps_marks_a_row_of_units(read):
    for units in ("s,", "s,1"):
        assert read(f"t,u\n{units}\n0,5\n1,6\n", ["u"]).values.tolist() == [[5], [6]]
    assert len(read("state,u\non,1\noff,6\n", ["u"]).values) == 2


def test_a_column_in_use_is_no_clock_and_stamps_can_be_turned_off(read):
    assert read("t,u\n3,1\n2,1\n1,1\n", ["u", "t"]).times is None
    assert read("t,u\n3,1\n2,1\n1,1\n", ["u"], use_stamps=False).times is None
