"""CSV files as people save them."""

import numpy as np
import pandas as pd
import pytest

from jax_bptt.cli import table
from jax_bptt.cli.table import read_table
from jax_bptt.identification import clock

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
    "double spaced": CLEAN.replace("\n", "\n\n \n"),
    "aligned": "% Rig 7\n  Débit   Temp °C\n    1.5       -20\n\t0.25 1.2345D+03\n -3\t 2e-3  \n",
    "quoted among spaces": '"Débit" "Temp °C"\n1,5 -20\n0,25 1234,5\n-3 2e-3\n# End\n',
    "wrapped name": CLEAN.replace("Temp °C", '"Temp\n°C"'),
    "totals": "Row,Débit,Temp °C\n1,1.5,-20\n2,0.25,1234.5\n3,-3,2e-3\n\nTotal,-1.25,1214.5\n",
}


@pytest.mark.parametrize("form", FORMS)
def test_the_same_numbers(read, form):
    assert read(FORMS[form]).values.tolist() == VALUES


def test_missing_values_blank_rows_and_optional_columns(read):
    found = read("u;y\n1;\n-200,0;NaN\n;\n\n4;-200\n", ["U"], ["y", "z"], missing="-200")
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
    found = read("u,mode\r1,max\r2,off\r,\r\r3,max\r", ["u"])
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
        ("u,y\n1,2\n3\0\0\0,4\n5,6\n", "NUL bytes"),
        ("u,y\n" + "1,2\n" * 900 + "\0" * 512 + "5,6\n" * 900, "NUL bytes"),
        ("u,y\n1,25.5\n3,2" + "\0" * 99, "line 3 holds NUL bytes"),
        ("u,y\n\n1,2\n\n3,x\n", r"line 5 \(data row 1\)"),
        ("t u y\n0 1 2\n1   3\n2 4 5\n", "line 3 has fewer cells"),
        ("flow rate u y\n0 1 2\n1 2 3\n", "line 2 has fewer cells"),
        ("1,2\n3,4\n", "no column 'u'.*by number, from 1 to 2"),
        ("", "is empty"),
        (bytes(range(256)) * 9, "not a text file"),
        ("u,y\n1,2\n".encode("utf-16-le"), "not a text file in UTF-8"),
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
        (
            "time",
            "2024-10-26 23:00 CEST|2024-10-27 05:00 CET|2024-10-27 11:00 CET",
            [25_200, 21_600],
        ),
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


@pytest.mark.parametrize(
    "content",
    [
        "1,2\n3.5,4\n5,6\n",
        "1.0 2.0\n3.5 4.0\n5.0 6.0\n",
        "1;2\n3,5;4\n5;6\n",
        "1 2\n3,5 4\n5 6\n",
        "1, 2\n\n3.5, 4\n\n5, 6\n",
        "1\t2\tpump 3 on\n3.5\t4\t\n5\t6\toff\n",
        "1,2,on\n3.5,4,off\n5,6,on\n",
        "# Run 1 of 2\n% 2 1\n  1.0e+00\t 2.0e+00\n  3.5e+00   4.0e+00\n\t5.0e+00\t6.0e+00\n",
        "\t1\t2\n\t3.5\t4\n\t5\t6\n",
        "1.0,2,start\n3.5,4,3 pumps\n5,6,3 pumps\n",
        "Rig 7\nRate,100\n1,2\n3.5,4\n5,6\n",
        "flow,level\nl/s,m\n1,2\n3.5,4\n5,6\n",
        "x-axis,2,1\n0,2,1\n1,4,3.5\n2,6,5\n",
        "2,1\nVolt,Volt\n2,1\n4,3.5\n6,5\n",
        ",1,2\n0,1,2\n1,3.5,4\n2,5,6\n",
    ],
)
def test_columns_go_by_number_unless_they_have_such_names(read, content):
    found = read(content, ["1", "2"])
    assert (found.names, found.values.tolist()) == (("1", "2"), [[1, 2], [3.5, 4], [5, 6]])


@pytest.mark.parametrize("first", ["2,1", "2 1", "2,1,2024-01-01"])
def test_a_first_row_that_looks_like_the_numbers_of_columns_is_data(read, first):
    assert read(f"{first}\n" * 3, ["1", "2"]).values.tolist() == [[2, 1]] * 3


@pytest.mark.parametrize(("header", "names"), [("", ["2", "3"]), ("t u y", ["u", "y"])])
def test_what_numpy_saves(tmp_path, header, names):
    values = np.c_[np.arange(20) / 10, np.random.default_rng(0).normal(size=(20, 2))]
    np.savetxt(tmp_path / "data.txt", values, header=header)
    found = read_table(tmp_path / "data.txt", names)
    assert np.c_[found.times, found.values].tolist() == values.tolist()


@pytest.mark.parametrize(
    ("content", "name"),
    [
        ("Date Time u\n{} 7\n{} 8\n", "u"),
        ("Local time    Tank 1\n{} 7\n{}   8\n", "Tank 1"),
        ("time u\n{} 7\n{} 8\n", "u"),
        ("Date Time u [V]\n{} 7\n{} 8\n", "u [V]"),
        ("{} 7\n{} 8\n", "3"),
        ("{},7\n{},8\n", "2"),
    ],
)
def test_dates_among_spaces(read, content, name):
    found = read(content.format("2024-01-01 23:59:00", "2024-01-02 00:01:00"), [name])
    assert (found.values.tolist(), np.diff(found.times).tolist()) == ([[7], [8]], [120])


def test_in_one_column_a_missing_value_is_written_out(read):
    found = read('u\n1\n\n2\n""\nNaN\n3\n', ["u"])
    np.testing.assert_equal(found.values.ravel(), [1, 2, np.nan, np.nan, 3])


@pytest.mark.parametrize(
    ("top", "stamps", "unit"),
    [
        ("Time [ms],u", "0|10|20", "ms"),
        ("time_min,u", "0|10|20", "min"),
        ("t,u\nhours,V", "0|10|20", "h"),
        ("t,u", "0|10|20", ""),
        ("Time (h),u", "10:00|10:10|10:20", "s"),
        ("Date,u", "45292|45292.00694|45292.01389", "s"),
        ("n,u", "0|10|20", ""),
    ],
)
def test_the_unit_of_time(read, top, stamps, unit):
    assert read(top + "".join(f"\n{x},7" for x in stamps.split("|")), ["u"]).time_unit == unit


@pytest.mark.parametrize(
    ("file", "names", "period", "unit", "repeats"),
    [
        ("heater_step.csv", ["Q1", "T1"], 1, "", [0]),
        ("scope_periodic.csv", ["1", "2"], 25e-6, "s", []),
        ("air_quality.csv", ["T"], 3600, "s", []),
    ],
)
def test_published_clocks(data, file, names, period, unit, repeats):
    found = read_table(data / file, names)
    times = clock.read(pd.DataFrame(found.values, found.times))
    assert (times.period, found.time_unit) == (pytest.approx(period, 0.002), unit)
    assert np.flatnonzero(times.strides != 1).tolist() == repeats


def test_a_given_decimal_comma_splits_no_column_without_a_name(read):
    assert read("1,5\n2,5\n", ["1"], decimal=",").values.tolist() == [[1.5], [2.5]]


@pytest.mark.parametrize("name", ["m³/h", "Système", "Año", "Füllstand °C", "Coût €"])
@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
def test_names_beyond_ascii(read, name, encoding):
    assert read(f"{name};y\n1;2\n".encode(encoding), [name]).names == (name,)


@pytest.mark.parametrize(
    ("name", "encoding"), [("Расход", "cp1251"), ("Napätie, celá sieť", "cp1250")]
)
def test_other_code_pages_serve_but_for_their_own_letters(read, name, encoding):
    content = f"{name};y\n1;2\n".encode(encoding)
    assert read(content, ["1", "2"]).values.tolist() == [[1, 2]]
    with pytest.raises(ValueError, match="save the file in UTF-8"):
        read(content, [name])


@pytest.mark.parametrize("separator", [";", "\t"])
def test_thousands_by_spaces_without_a_header(read, separator):
    assert read(f"0,5{separator}1 436,4\n" * 3, ["1", "2"]).values.tolist() == [[0.5, 1436.4]] * 3


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-16"])
@pytest.mark.parametrize("header", ["T[°C],u[%]", "°C,m³/h", "±V,T_°C", "°C,%RH"])
def test_units_in_names_survive_decoding(read, header, encoding):
    content = (header + "\n" + "1.5,2\n" * 300).encode(encoding)
    assert read(content, header.split(",")).names == tuple(header.split(","))


def test_a_time_of_day_beside_a_full_stamp_counts_once(read):
    rows = "".join(f"2024-03-01 10:00:{s},10:00:{s},1\n" for s in (10, 20, 30))
    assert np.diff(read("timestamp,time,u\n" + rows, ["u"]).times).tolist() == [10, 10]


def test_a_density_is_no_clock_and_a_numbered_row_is_no_comment(read):
    found = read("run,t/m3,u\n# 1,1.5,7\n# 2,1.6,8\n# 3,1.9,9\n", ["u"])
    assert found.times is None and found.values.ravel().tolist() == [7, 8, 9]
