"""The report, read as text and in a browser with no network."""

import json
import re
import shutil
from html import unescape

import numpy as np
import pandas as pd
import pytest
from helpers import TRIPLET, analyse, simulate
from hypothesis import given
from hypothesis import strategies as st
from matplotlib import pyplot

import spide_scverse as spide
from spide_scverse._report import call_tables, pictures

MARKUP, MATHS = "</script><b>T & B", "$x^{$ {{ 1 + 1 }}"
BROWSERS = ("chromium", "chromium-browser", "google-chrome", "chrome")


@pytest.fixture(scope="module")
def odd(cohort):
    adata = cohort.copy()
    adata.obs["cell_type"] = adata.obs["cell_type"].cat.rename_categories({"type_0": MARKUP, "type_1": MATHS})
    spide.tl.calibrate(analyse(adata), null="labels", n=2, rng=0, progress=False)
    return adata


@pytest.fixture(scope="module")
def written(odd, tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "new folder" / "report.html"
    spide.report(odd, path, title=MARKUP, n_top=1)
    return path


@pytest.fixture
def text_of(tmp_path, monkeypatch):
    """The words of a report, whose plots are not drawn."""
    monkeypatch.setattr(pictures, "drawn", lambda *_, **__: pictures.Picture("", 1))

    def read(data, **arguments):
        spide.report(data, tmp_path / "report.html", **{"n_top": 0} | arguments)
        page = re.sub(
            r"<(script|style).*?</\1>|<[^>]*>", " ", (tmp_path / "report.html").read_text("utf-8"), flags=re.S
        )
        return " ".join(unescape(page).split())

    return read


@pytest.fixture
def page(written):
    executable = next(filter(None, map(shutil.which, BROWSERS)), None)
    if executable is None:
        pytest.skip("there is no Chromium on the path")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        quiet = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
        page = playwright.chromium.launch(executable_path=executable, args=quiet).new_page(offline=True)
        problems, requests = [], []
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", problems.append)
        page.on("request", lambda request: requests.append(request.url))
        page.goto(written.as_uri())
        yield page
        assert problems == []
        assert [url for url in requests if not url.startswith("data:")] == [written.as_uri()]


def held_tables(path):
    return [json.loads(table) for table in re.findall(r'application/json">(.*?)</script>', path.read_text("utf-8"))]


def shown(table):
    cells = table.locator("tbody tr").evaluate_all("rows => rows.map(row => [...row.cells].map(c => c.textContent))")
    return pd.DataFrame(cells, columns=table.locator("th").all_text_contents())


def test_it_sorts_filters_and_pages_in_a_browser(page, odd):
    results, table = spide.get.results(odd).sort_values(["qvalue", "pvalue"]), page.locator("#calls-condition")
    n_calls = (results["qvalue"] <= 0.05).sum()
    assert shown(table)["gene"].tolist() == results["gene"][:n_calls].tolist() != []

    table.get_by_role("checkbox").check()
    held = results[: n_calls + call_tables.NEAR_MISSES]
    table.get_by_role("button", name="Next").click()
    assert shown(table)["gene"].tolist() == held["gene"][15:30].tolist()
    for ascending in (True, False):
        table.get_by_role("button", name="log2fc").click()
        expected = held["log2fc"].sort_values(ascending=ascending)[:15]
        np.testing.assert_allclose(shown(table)["log2fc"].astype(float), expected, rtol=5e-3)
    table.get_by_role("button", name="gene", exact=True).click()
    assert shown(table)["gene"].tolist() == sorted(held["gene"], key=lambda name: int(name[5:]))[:15]

    table.get_by_label("Filter index_type").fill("t & b")
    table.get_by_label("Filter estimate").fill("<0")
    assert set(shown(table)["index_type"]) == {MARKUP}
    assert (
        table.locator("output")
        .text_content()
        .endswith(f" of {len(held.query('index_type == @MARKUP & estimate < 0'))}")
    )
    table.get_by_label("Filter gene").fill("=gene_")
    assert shown(table).empty

    assert page.title() == page.inner_text("h1") == MARKUP
    assert MATHS in page.inner_text("#design")
    widths = page.locator("img").evaluate_all("images => images.map(image => image.naturalWidth)")
    assert len(widths) >= 10 and min(widths) > 300


def test_it_holds_the_librarys_calls_and_leaves_nothing_behind(written, odd):
    page, held = written.read_text("utf-8"), held_tables(written)
    tests = ("condition", "pooled", "celltype", "overall")
    assert [table["n_calls"] for table in held] == [len(spide.get.results(odd, test=test, fdr=0.05)) for test in tests]
    assert all(f'id="key-{name}"' in page for table in held for name in table["columns"])
    assert MARKUP not in page and spide.__version__ in page and "of 2 runs on shuffled data" in page
    assert list(written.parent.iterdir()) == [written] == list(written.parents[1].glob("*/*"))


def test_with_no_calls_it_says_what_could_have_been_found(text_of):
    adata = analyse(simulate(n_pooled=0, n_condition=0))
    detectable = spide.get.summary(adata).loc["treated - control", "detectable_log2fc"]
    text = text_of(adata)
    assert "The condition test made no call" in text and "No pair has a call" in text
    assert f"{detectable.min():.3g} across" in text and f"{detectable.max():.3g} in that with the least" in text
    with pytest.warns(UserWarning, match="Only 0 of"):
        spide.tl.test(adata, min_samples=9)
    assert "Nothing could be tested, so it could have found nothing" in text_of(adata)


def test_the_methods_follow_the_settings(adata, clean, text_of):
    assert "Slopes were corrected" in text_of(clean) and "moderated across triplets" in text_of(clean)
    adata.obs["margin"] = adata.obsm["spatial"][:, 0]
    analyse(adata, {"gradients": "margin"}, condition=None, method="sandwich", leakage=False, index="type_0")
    text = text_of(adata, fdr=0.2)
    assert "Slopes were not corrected" in text and "included gradients" in text and "q ≤ 0.2 by" in text
    assert "moderated across" not in text and "Condition test" not in text


def test_changed_counts_cost_only_the_evidence(clean, text_of):
    adata = clean.copy()
    with pytest.warns(UserWarning, match="does not draw"):
        assert f"in {adata.n_obs:,} cells" in text_of(adata[:100].copy(), n_top=1)
    adata.layers["counts"], adata.X = adata.X, adata.X.log1p()
    with pytest.warns(UserWarning, match="does not draw"):
        assert "could not be drawn" in text_of(adata, n_top=1)
    assert "Leaving out one sample at a time" in text_of(adata, n_top=1, layer="counts")


def test_a_failure_leaves_the_earlier_file(clean, cohort, tmp_path):
    path, figures = tmp_path / "report.html", pyplot.get_fignums()
    path.write_text("earlier")
    with pytest.raises(ValueError, match=r"Run `tl\.niches`"):
        spide.report(cohort, path)
    with pytest.raises(ValueError, match="one HTML file"):
        spide.report(clean, tmp_path / "cohort.h5ad")
    assert path.read_text() == "earlier" and list(tmp_path.iterdir()) == [path] and pyplot.get_fignums() == figures


@given(st.lists(st.lists(st.floats(0, 0.1), max_size=40), min_size=1, max_size=4))
def test_the_tables_share_their_room_and_keep_the_strongest(qvalues):
    tables = {str(test): pd.DataFrame({"qvalue": q, "pvalue": q}, dtype=float) for test, q in enumerate(qvalues)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(call_tables, "MAX_ROWS", 30)
        held = call_tables.call_tables(tables, 0.05).values()
    assert sum(table["n_rows"] for table in held) <= 30
    for q, table in zip(qvalues, held, strict=True):
        assert table["n_calls"] == sum(value <= 0.05 for value in q)
        assert table["n_rows"] >= min(len(q), 30 // len(qvalues))
        if q:
            np.testing.assert_allclose(table["columns"]["qvalue"]["values"], sorted(q)[: table["n_rows"]], 5e-3, 1e-300)


def test_a_million_calls_take_under_five_megabytes(clean):
    rng, table = np.random.default_rng(0), spide.get.results(clean).filter(call_tables.COLUMNS)
    table = table.sample(10**6, replace=True, random_state=0)
    table[table.select_dtypes(float).columns.drop("sigma")] *= rng.random((len(table), 1)) / 20
    table["gene"] = pd.Categorical.from_codes(rng.integers(20_000, size=len(table)), [f"G{n}" for n in range(20_000)])
    held = call_tables.call_tables({"condition": table}, 0.05)
    assert held["condition"]["n_calls"] == 10**6 and len(json.dumps(held, separators=(",", ":"))) < 5e6


def test_it_shows_what_each_call_survives_and_which_types_lie_together(clean, text_of, tmp_path):
    adata = clean.copy()
    is_known = (adata.obs["cell_type"] != "type_0").to_numpy()
    adata.obs["side"] = np.where(is_known, adata.obsm["spatial"][:, 0] // 200, np.nan)
    spide.tl.sensitivity(adata, within="side", test="pooled", progress=False)
    spide.tl.proximity(adata, sample_key="patient", condition="condition", progress=False)
    text, expected = text_of(adata, n_top=1), spide.get.sensitivity(adata, level="call")
    assert 0 < expected["survives"].sum() < len(expected)
    assert f"{expected['survives'].sum()} of the {len(expected)} retested calls survive" in text
    condition, pooled, *_, proximity = held_tables(tmp_path / "report.html")
    assert "survives" not in condition["columns"] and "Above 0, the types are closer" in text
    assert proximity["n_rows"] == len(spide.get.results(adata, test="proximity"))
    assert (
        f"{(spide.get.results(adata, test='proximity', fdr=0.05)['contrast'] == 'pooled').sum()} for “pooled”" in text
    )
    names = [*TRIPLET, "survives"]
    labels = {name: pooled["columns"][name] for name in names}
    found = pd.DataFrame({name: pd.Categorical.from_codes(one["codes"], one["labels"]) for name, one in labels.items()})
    expected["survives"] = np.where(expected["survives"], "yes", "no")
    assert sorted(found.dropna().to_numpy().tolist()) == sorted(expected[names].to_numpy().tolist())
