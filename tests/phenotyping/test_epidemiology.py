import math
from datetime import date

import pandas as pd
import pytest

from leafspot import DataError, DataWarning, audpc, grade, summarise

SCALE = {0: 0, 1: 5, 3: 25, 5: 50, 7: 100}
DATE_VARIANTS = [  # of 25 March twice, then 4 April
    ["2027-03-25", " 2027/3/25 ", "20270404"],
    ["2027-03-25T00:30+01:00", "2027-03-25T23:30+01:00", "2027-04-04T00:30+02:00"],
    ["25.03.2027", "25/3/2027 4:30 PM", "04.04.2027"],
    ["3/25/2027", "March 25, 2027", "4-Apr-2027"],
    ["2027年3月25日", "2027:03:25 16:30:00", date(2027, 4, 4)],
    pd.to_datetime(["2027-03-25 00:30", "2027-03-25 23:30", "2027-04-04 00:30"]).tz_localize("CET"),
]


def test_grade_includes_upper_limits():
    assert grade([0, 0.01, 5, 5.01, 25, 50, 100], SCALE).tolist() == [0, 1, 1, 3, 3, 5, 7]
    assert grade(30, [0, 10, 50, 100]) == 2 and math.isnan(grade(math.nan, SCALE))
    for percent, scale in [(101, SCALE), (1, [0, 50]), (1, [10, 5, 100])]:
        with pytest.raises(DataError):
            grade(percent, scale)


def test_summarise_matches_worked_example():
    table = pd.DataFrame(
        {"plot": ["a"] * 5 + ["b"], "percent": [0, 4, 20, 60, math.nan, 2]}, index=[0] * 6
    )
    plot_a, plot_b = summarise(table, "plot", scale=SCALE).to_dict("records")
    expected = {"leaves": 4, "unmeasured": 1, "incidence": 75, "mean_severity": 21}
    assert {name: plot_a[name] for name in expected} == expected
    assert plot_a["disease_index"] == pytest.approx(100 * (0 + 1 + 3 + 7) / (4 * 7))
    assert [plot_a[f"grade {number}"] for number in SCALE] == [1, 1, 1, 0, 1]
    assert plot_b["mean_severity"] == 2
    assert summarise(table, diseased_above=3)["incidence"].tolist() == [60]


@pytest.mark.parametrize("convert", [list, pd.to_datetime, lambda _: [21, 0, 0, 7, 0]])
def test_audpc_matches_worked_example(convert):
    dates = ["2027-03-13", "2027-02-20", "2027-02-20", "2027-02-27", "2027-02-20"]
    table = pd.DataFrame(
        {"plot": list("aaaab"), "date": convert(dates), "percent": [30, 1, 3, 10, 5]}
    )
    with pytest.warns(DataWarning, match=r"\['b'\]"):
        plot_a, plot_b = audpc(table, "plot").to_dict("records")
    area = 7 * (2 + 10) / 2 + 14 * (10 + 30) / 2
    assert plot_a == {
        "plot": "a",
        "audpc": area,
        "days": 21,
        "assessments": 3,
        "standardised": area / 21,
    }
    assert math.isnan(plot_b["audpc"]) and audpc(table[:4])["audpc"].tolist() == [area]


@pytest.mark.parametrize(
    ("dates", "cause"),
    [
        (["03/04/2027", "05/04/2027", "07/04/2027"], "either month"),
        (["25/03/2027", "03/26/2027", "2027-04-08"], "not a date"),
        (["2027-02-28", "2027-02-30", "2027-03-04"], "'2027-02-30'"),
        (["2027-03", "2027-04", "2027-05"], "not a date"),
        (["25/03/27", "01/04/27", "08/04/27"], "4-digit year"),
        ([0, 7, "week 2"], "not a date"),
        ([25032027, 26032027, 27032027], "not a date"),
        *(
            (convert(dates), "count of days")
            for convert in (list, pd.to_numeric)
            for dates in (
                ["25.03", "01.04", "08.04"],
                ["3.25", "4.01", "4.08"],
                ["010627", "050627", "090627"],
                ["040627", "040727", "050627"],  # within the range of spreadsheet serials
                ["270601", "270605", "270609"],
                ["0325", "0401", "0408"],
                ["2503", "0104", "0804"],
                ["2025", "2026", "2027"],
                ["1805932800", "1806537600", "1807142400"],
                ["0", "7", "inf"],
            )
        ),
    ],
)
def test_audpc_rejects_ambiguous_dates(dates, cause):
    with pytest.raises(DataError, match=cause):
        audpc(pd.DataFrame({"date": dates, "percent": [0, 10, 20]}))


@pytest.mark.parametrize(
    "dates",
    [
        [20270325, 20270325, 20270404],
        ["2027-03-25 09:00", "2027-03-25 16:30", "2027-04-04 11:00"],
        pd.to_timedelta([3, 3, 13], unit="D"),
        pd.Categorical([3, 3, 13]),
        ["3", "3 ", "13"],
        [0.5, 0.5, 10.5],
        [95, 95, 105],
        [46471.4, 46471.7, 46481.5],
        [20270325.0, 20270325.0, 20270404.0],
        *DATE_VARIANTS,
    ],
)
def test_audpc_is_invariant_to_date_format(dates):
    (row,) = audpc(pd.DataFrame({"date": dates, "percent": [0, 4, 10]})).itertuples()
    assert (row.audpc, row.assessments) == (10 * (2 + 10) / 2, 2)


@pytest.mark.parametrize("dates", DATE_VARIANTS)
def test_summarise_groups_by_calendar_day(dates):
    summary = summarise(pd.DataFrame({"date": dates, "percent": [0, 4, 10]}), "date")
    assert summary["date"].astype(str).tolist() == ["2027-03-25", "2027-04-04"]
    assert summary["mean_severity"].tolist() == [2, 10]


@pytest.mark.parametrize("dtype", [object, "category"])
@pytest.mark.parametrize(("label", "variant"), [("A", "A "), ("A 1", " A\xa01\u200b"), (1, "1")])
def test_label_variants_form_one_group(label, variant, dtype):
    plots = pd.Series([label] * 5 + [variant], dtype=dtype)
    table = pd.DataFrame({"Plot ": plots, "Date": [0, 0, 7, 7, 14, 14]})
    table["percent"] = [0, 0, 10, 10, 40, 60]
    assert audpc(table, "plot")[["plot", "audpc"]].values.tolist() == [[str(label), 35 + 210]]
    assert summarise(table, "plot")["leaves"].tolist() == [6]


def test_labels_differing_only_in_case_require_categorical_dtype():
    table = pd.DataFrame({"genotype": ["Rr", "rr"], "percent": [1, 2]})
    with pytest.raises(DataError, match="'Rr' and 'rr'"):
        summarise(table, "genotype")
    assert summarise(table.astype({"genotype": "category"}), "genotype").shape[0] == 2
    with pytest.raises(DataError, match="blanks"):
        summarise(table.replace("rr", " "), "genotype")


def test_date_like_categories_are_not_parsed():
    crosses = ["2019-12-45", "2019-12-5"]
    table = pd.DataFrame({"cross": pd.Categorical(crosses), "percent": [1, 2]})
    assert summarise(table, "cross")["cross"].tolist() == crosses


def test_audpc_is_nan_for_incomplete_groups():
    table = pd.DataFrame(
        [("full", 0, 0), ("full", 7, 6), ("full", 14, 20), ("gap", 0, 0), ("gap", 14, 20)]
        + [("no leaf", day, percent) for day, percent in [(0, 0), (7, math.nan), (14, 20)]]
        + [("early", 0, 0), ("early", 7, 6), ("late", 7, 6), ("late", 14, 20)],
        columns=["plot", "date", "percent"],
    )
    with pytest.warns(DataWarning, match="'early', 'gap', 'late', 'no leaf'"):
        areas = audpc(table, "plot").set_index("plot")
    assert areas["audpc"].dropna().to_dict() == {"full": 21 + 91}
    assert areas["standardised"].dropna().to_dict() == {"early": 3, "full": 8, "late": 13}


@pytest.mark.parametrize("function", [summarise, audpc])
@pytest.mark.parametrize("invalid", [-999, 250, math.inf, "12,5"])
def test_invalid_percentage_is_rejected(function, invalid):
    with pytest.raises(DataError, match=f"'severity'.*{invalid}"):
        function(pd.DataFrame({"date": [0, 7], "severity": [1, invalid]}), value="severity")


def test_audpc_warns_of_single_assessment():
    with pytest.warns(DataWarning, match="at least 2 days"):
        assert audpc(pd.DataFrame({"date": [7, 7], "percent": [1, 3]}))["audpc"].isna().all()


def test_lesion_counts_may_exceed_100():
    table = pd.DataFrame({"date": [0, 2], "lesions rust": [50, 250]})
    assert audpc(table, value="lesions rust")["audpc"].tolist() == [300]


def test_scale_accepts_series_indexed_by_grade():
    assert grade([3, 20, 80], pd.Series(SCALE)).tolist() == [1, 3, 7]
    summary = summarise(pd.DataFrame({"percent": [3, 80]}), scale=pd.Series(SCALE))
    assert summary[["grade 7", "disease_index"]].values.tolist() == [[1, pytest.approx(400 / 7)]]


@pytest.mark.parametrize(
    "scale", ["horsfall-barratt", 9, {"low": 5, "high": 100}, [0, math.nan, 100], [-5, 100], []]
)
def test_grade_rejects_invalid_scale(scale):
    with pytest.raises(DataError, match="scale"):
        grade(1, scale)
