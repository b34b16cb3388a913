"""The report, as a real browser shows it."""

import errno
import os
import re
import shutil

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from builders import make_adata, run_cli
from selenium import webdriver
from selenium.webdriver.common.by import By

import shardify

pytestmark = pytest.mark.filterwarnings("ignore::shardify.ShardifyWarning")

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE 127.0.0.1",
]
HOSTILE = [
    "</script><script>window.ran = 1</script>",
    "<img src=x onerror='window.ran = 1'>",
    "<!--<script>",
    "\"quoted\" & 'single' &amp; \\u003c",
    "$data ${script} {{x}} `x`",
    "__proto__",
    "🧬 \u2028 \u202eright to left",
    "w" * 300,
]


class Page:
    def __init__(self, driver, folder):
        self.driver, self._folder = driver, folder

    def open(self, shards, *, width=1100, theme="light"):
        file = self._folder / f"{len(list(self._folder.iterdir()))}.html"
        ran = run_cli("report", shards.path, file)
        assert (ran.status, ran.out + ran.err) == (0, f"Wrote {file}\n")
        metrics = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        media = {"features": [{"name": "prefers-color-scheme", "value": theme}]}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", media)
        self.driver.get(file.as_uri())

    def value(self, expression, *arguments):
        return self.driver.execute_script(f"return {expression}", *arguments)

    def each(self, selector, expression="node.textContent"):
        nodes = "[...document.querySelectorAll(arguments[0])]"
        return self.value(f"{nodes}.map((node) => {expression})", selector)

    def rows(self, selector):
        cells = "[...node.cells].filter((c) => c.className != 'plot').map((c) => c.textContent)"
        return self.each(f"{selector} tbody tr", cells)

    def numbers(self, selector):
        return {name: [number(text) for text in rest] for name, *rest in self.rows(selector)}

    def click(self, selector, text):
        nodes = self.driver.find_elements(By.CSS_SELECTOR, selector)
        node = nodes[[own.startswith(text) for own in self.each(selector)].index(True)]
        self.value("arguments[0].scrollIntoView({block: 'center'})", node)
        node.click()

    def search(self, selector, text):
        self.driver.find_element(By.CSS_SELECTOR, f"{selector} input[type=search]").send_keys(text)

    def terms(self):
        shown = "node.checkVisibility() && [node.firstChild.title, node.lastChild.textContent]"
        return {name: number(n) for name, n in filter(None, self.each(".term", shown))}


def number(text):
    return float(re.sub("[,%×]", "", text).replace("−", "-")) / (100 if "%" in text else 1)


@pytest.fixture(scope="module")
def driver():
    browser = next(filter(None, map(shutil.which, ["chromium", "google-chrome"])), None)
    chromedriver = shutil.which("chromedriver")
    if not browser or not chromedriver:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            "needs chromium and chromedriver on PATH"
        )
    options = webdriver.ChromeOptions()
    options.binary_location = browser
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in FLAGS + ["--no-sandbox"] * as_root:
        options.add_argument(flag)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SE_OFFLINE", "true")
        patch.setenv("SE_AVOID_STATS", "true")
        with webdriver.Chrome(options, webdriver.ChromeService(chromedriver)) as started:
            yield started


@pytest.fixture
def page(driver, tmp_path_factory):
    """A browser page. After the test, the console must be empty and no number may be NaN."""
    page = Page(driver, tmp_path_factory.mktemp("pages"))
    yield page
    assert driver.get_log("browser") == []
    assert not re.search(
        "NaN|Infinity|∞|undefined", "".join(page.each("header, main", "node.outerHTML"))
    )


@pytest.fixture(scope="module")
def atlas(tmp_path_factory):
    """Two inputs with different genes, the second appended, and the cells that they keep."""
    folder = tmp_path_factory.mktemp("atlas")
    first = make_adata((150, 40, 12, 3), genes=60)
    second = make_adata((20, 0, 9, 0, 6), genes=80, seed=1, prefix="more")[:, 30:].copy()
    first.obs.loc[first.obs_names[:7], "cell_type"] = np.nan
    (folder / "tree.csv").write_text(
        "child,parent\ntype 0,left\ntype 1,left\ntype 1,right\ntype 2,right\n"
        "left,root\nright,root\ntype 3,root\ntype 4,root\n"
    )
    options = {"val": 0.2, "min_genes": 19, "hierarchy": {"cell_type": folder / "tree.csv"}}
    kept = []
    for name, adata in {"first.h5ad": first, "second.h5ad": second}.items():
        adata.write_h5ad(folder / name)
        shards = shardify.convert(folder / name, folder / "out", append=bool(kept), **options)
        x = adata.X.toarray()
        obs = adata.obs.assign(total=x.sum(1), genes=(x > 0).sum(1), input=name)
        kept.append(obs[obs["genes"] >= 19])
    return shards, pd.concat(kept).assign(split=shards.obs["_split"].astype(str))


@pytest.mark.slow
def test_class_sizes_by_split_equal_a_crosstab(page, atlas):
    shards, obs = atlas
    page.open(shards)
    expected = pd.crosstab(obs["cell_type"], obs["split"], margins=True).drop("All")
    assert page.numbers("#classes") == {k: row.tolist() for k, row in expected.iterrows()}
    assert page.each(".tiles dt + dd")[:3] == [str(len(obs)), "80", "5"]
    assert f"No label: {obs['cell_type'].isna().sum()} cells" in page.each(".cautions")[0]


@pytest.mark.slow
def test_bars_are_on_a_log_scale(page, atlas):
    page.open(atlas[0])
    sizes = [train for train, _, _ in page.numbers("#classes").values()]
    widths = page.each("#classes .bars i:first-of-type", "node.getBoundingClientRect().width")
    assert np.corrcoef(np.log(sizes), widths)[0, 1] > 0.9999


@pytest.mark.slow
def test_the_tree_folds_and_counts_a_cell_once_under_two_parents(page, atlas):
    shards, obs = atlas
    page.open(shards)
    sizes = obs["cell_type"].value_counts().to_dict()
    left, right = sizes["type 0"] + sizes["type 1"], sizes["type 1"] + sizes["type 2"]
    whole = {**sizes, "left": left, "right": right, "root": sum(sizes.values())}
    assert page.terms() == whole
    page.click("summary.term", "left")
    assert page.terms().keys() == whole.keys() - {"type 0"}
    page.click("#hierarchy button", "Fold")
    assert list(page.terms()) == ["root"]
    page.click("summary.term", "root")
    assert page.terms().keys() == {"root", "left", "right", "type 3", "type 4"}
    page.click("#hierarchy button", "Unfold")
    assert page.terms() == whole
    page.search("#hierarchy", "RIGH")
    assert list(page.terms()) == ["right"]


@pytest.mark.slow
def test_a_term_with_many_children_shows_them_a_batch_at_a_time(page, tmp_path):
    adata = make_adata((1,) * 120, genes=3)
    pd.DataFrame({"child": adata.obs["cell_type"], "parent": "all"}).to_csv(
        tmp_path / "tree.csv", index=False
    )
    hierarchy = {"cell_type": tmp_path / "tree.csv"}
    page.open(shardify.convert(adata, tmp_path / "out", hierarchy=hierarchy))
    assert len(page.terms()) == 51
    page.click(".more", "70 more")
    page.click(".more", "20 more")
    assert page.terms() == {"all": 120, **adata.obs["cell_type"].value_counts()}


@pytest.mark.slow
def test_each_policy_shows_what_a_loader_given_its_code_delivers(page, atlas):
    shards, obs = atlas
    page.open(shards)
    train = obs[obs["split"] == "train"]
    codes = page.each("#policies code")
    assert len(codes) == 6
    for place, code in enumerate(codes):
        ratios = eval(
            code, {name: getattr(shardify, name) for name in shardify.__all__ if name in code}
        )
        rows = np.concatenate([b["index"] for b in shardify.wds_loader(shards, ratios=ratios)])
        draws = obs["cell_type"].iloc[rows].value_counts()
        repeats = draws / train["cell_type"].value_counts()
        page.click("#policies label", code)
        shown = pd.DataFrame(page.numbers("#shares"), ["natural", "share", "draws", "repeats"]).T
        assert shown["draws"].to_dict() == draws.to_dict()
        assert shown["repeats"].to_dict() == pytest.approx(repeats.to_dict(), rel=0.005)
        assert shown["share"].to_dict() == pytest.approx(dict(draws / len(rows)), abs=2 / len(rows))
        epoch, *_, most, seen = list(page.numbers("#policies").values())[place]
        expected = len(rows), repeats.max(), len(set(rows)) / len(train)
        assert (epoch, most, seen) == pytest.approx(expected, rel=0.005)


@pytest.mark.slow
def test_depth_equals_the_quantiles_of_the_inputs_matrices(page, atlas):
    shards, obs = atlas
    page.open(shards)
    expected = obs[["total", "genes"]].quantile([0, 0.05, 0.5, 0.95, 1]).T.to_numpy().ravel()
    assert list(map(number, page.each("#depth dd"))) == pytest.approx(expected, abs=0.5)
    for tooltip in page.each("#depth .pair > :last-child rect"):
        low, high, cells = map(int, re.findall(r"\d+", tooltip))
        assert obs["genes"].between(low, high).sum() == cells


@pytest.mark.slow
def test_an_append_shows_in_panels_filters_inputs_and_provenance(page, atlas):
    shards, obs = atlas
    page.open(shards)
    groups = obs.groupby("input")
    first, second = groups.size()
    assert page.numbers("#panels") == {"first.h5ad": [60, first], "second.h5ad": [50, second]}
    assert page.each("#panels dd") == ["80", "30", "50", "2"]
    marks = "[...node.children].map((r) => [r.x.baseVal.value, r.width.baseVal.value])"
    assert page.each("#panels .strip", marks) == [[[0, 60]], [[0, 30], [60, 20]]]
    assert {name: row[0] for name, row in page.numbers("#filters").items()} == {
        "in the inputs": 240,
        "--min-genes 19": len(obs) - 240,
        "kept": len(obs),
    }
    medians = [list(map(number, row[-2:])) for row in page.rows("#inputs")]
    assert medians == groups[["total", "genes"]].median().to_numpy().tolist()
    assert page.each(".options code").count("--val 0.2") == 2
    page.click(".findings summary", "What")
    page.driver.execute_async_script("setTimeout(arguments[0], 50)")
    assert ["genes", "60"] in page.rows(".findings")


@pytest.mark.slow
def test_real_cells_show_their_ontology_and_chromosomes(page, shared_data, tmp_path):
    table = shared_data / "genes/gene_coordinates_mus_musculus.csv.gz"
    file = shared_data / "h5ad/mouse_cellxgene.h5ad"
    label = "cell_type_ontology_term_id"
    page.open(shardify.convert(file, tmp_path / "out", label=label, gene_positions=table))
    loci = pd.read_csv(table)
    own = loci[loci["gene_id"].str.split(".").str[0].isin(ad.read_h5ad(file).var["ensembl_id"])]
    shown = page.numbers("#genome")
    assert shown == {name: [n] for name, n in own["chrom"].value_counts().items()}
    assert list(shown) == [f"chr{n}" for n in [*range(1, 20), "X"]]
    assert page.rows("#classes")[0] == ["glutamatergic neuron CL:0000679", "298"]
    assert "neuron\nCL:0000540" in page.terms()


@pytest.mark.slow
def test_users_text_stays_text_and_fits_a_phone(page, tmp_path):
    adata = make_adata((6,) * len(HOSTILE))
    adata.obs["<b>kind"] = adata.obs["cell_type"].cat.rename_categories(HOSTILE)
    tree = pd.DataFrame({"child": HOSTILE, "parent": "<u>top</u>"})
    tree.to_csv(tmp_path / "tree.csv", index=False)
    adata.write_h5ad(tmp_path / "<s>in & 'out'.h5ad")
    shards = shardify.convert(
        tmp_path / "<s>in & 'out'.h5ad",
        tmp_path / "<em>out",
        label="<b>kind",
        hierarchy={"<b>kind": tmp_path / "tree.csv"},
        where="donor_id != '</script><u>'",
    )
    page.open(shards, width=360, theme="dark")
    for selector in "#classes bdi", "#shares bdi":
        assert sorted(page.each(selector)) == sorted(HOSTILE)
    assert page.terms().keys() == {*HOSTILE, "<u>top</u>"}
    assert page.driver.title == "<em>out · shardify report"
    assert page.each("#inputs bdi") == ["<s>in & 'out'.h5ad"]
    assert page.each("img, u, s, em, b:not(.bars b)") == []
    assert page.value("[window.ran, document.scripts.length]") == [None, 2]
    assert page.value("document.documentElement.scrollWidth") <= 360


@pytest.mark.slow
def test_the_page_loads_nothing_and_its_policy_refuses_other_code(page, atlas):
    page.open(atlas[0])
    assert page.value("performance.getEntriesByType('resource').length") == 0
    assert page.each("meta[http-equiv]", "node.content")[0].startswith("default-src 'none';")
    page.value(
        "document.body.append(Object.assign(document.createElement('style'), "
        "{textContent: 'main {display: none}'}))"
    )
    assert page.each("main", "node.checkVisibility()") == [True]
    assert "Content Security Policy" in page.driver.get_log("browser")[0]["message"]


@pytest.mark.slow
def test_the_page_follows_the_light_or_dark_setting(page, atlas):
    for theme in "light", "dark":
        page.open(atlas[0], theme=theme)
        (colours,) = page.each(
            "body", "(s => [s.color, s.backgroundColor])(getComputedStyle(node))"
        )
        text, ground = (np.mean([int(n) for n in re.findall(r"\d+", c)]) for c in colours)
        assert (ground - text if theme == "light" else text - ground) > 150


@pytest.mark.slow
def test_50000_joint_classes_are_paged_searched_and_sorted(page, tmp_path):
    codes = np.concatenate([np.arange(50_000), np.full(30, 12_345)])
    obs = pd.DataFrame(
        {"kind": [f"k{c % 500}" for c in codes], "who": [f"d{c // 500}" for c in codes]}
    )
    x = sp.csr_matrix(np.ones((len(codes), 2), np.float32))
    adata = ad.AnnData(x, obs.rename(index=str), pd.DataFrame(index=["a", "b"]))
    page.open(shardify.convert(adata, tmp_path / "out", label=["kind", "who"], encoding="packed"))
    assert page.value("document.querySelectorAll('*').length") < 2000
    assert page.rows("#classes")[0] == ["k345 | d24", "31"]
    assert "Nested()" in page.each("#policies code")
    page.click("#classes button", "Next")
    assert page.each("#classes [role=status]") == ["26–50 of 50,000 classes"]
    page.click("#classes th button", "Class")
    assert [name for name, _ in page.rows("#classes")] == [f"k0 | d{n}" for n in range(25)]
    page.search("#classes", "D99 k499")
    assert page.rows("#classes") == [["k499 | d99", "1"]]
    page.search("#classes", "?")
    assert page.each("#classes [role=status]") == ["No class matches"]


@pytest.mark.slow
def test_arrays_show_their_fields_and_nothing_about_genes(page, tmp_path):
    np.savez(tmp_path / "in.npz", x=np.ones((30, 4, 5), np.float32), y=np.arange(30) % 3)
    page.open(shardify.convert(tmp_path / "in.npz", tmp_path / "out", label="y"))
    assert page.each("section", "node.id") == [
        "classes",
        "ratios",
        "fields",
        "inputs",
        "provenance",
    ]
    assert page.numbers("#classes") == {"0": [10], "1": [10], "2": [10]}
    assert ["x", "array", "float32", "4 × 5"] in page.rows("#fields")


@pytest.mark.parametrize("values", [[[0, 0]], [[-1.5, 0.25], [0.5, 7.5]]])
@pytest.mark.slow
def test_cells_without_a_label_show_only_what_applies(page, tmp_path, values):
    adata = ad.AnnData(np.array(values, np.float32), var=pd.DataFrame(index=["a", "b"]))
    page.open(shardify.convert(adata, tmp_path / "out", no_label=True, counts="X"))
    assert page.each("section", "node.id") == ["depth", "inputs", "provenance"]


@pytest.mark.slow
def test_files_that_are_all_held_out_have_no_ratios(page, tmp_path):
    for name in "a.txt", "b.txt":
        (tmp_path / name).write_text(name)
    (tmp_path / "list.csv").write_text("path,label,split\na.txt,cat,test\nb.txt,dog,test\n")
    page.open(shardify.convert(tmp_path / "list.csv", tmp_path / "out"))
    assert page.each("section", "node.id") == ["classes", "fields", "inputs", "provenance"]
    assert page.each(".cautions li") == ["The train split is empty."]


@pytest.mark.slow
def test_an_unreadable_input_and_an_emptied_one_are_both_listed(page, tmp_path):
    (tmp_path / "bad.h5ad").write_bytes(b"not HDF5")
    for name, genes in ("few", 3), ("many", 40):
        make_adata(genes=genes, prefix=name).write_h5ad(tmp_path / f"{name}.h5ad")
    inputs = sorted(tmp_path.iterdir())
    page.open(shardify.convert(inputs, tmp_path / "out", skip_bad=True, min_genes=4))
    few, _, bad = page.rows("#inputs")
    assert [few[0], *few[2:]] == ["few.h5ad", "58", "0", "–", "–"]
    assert bad[0].endswith("bad.h5ad")
    assert page.each(".cautions li") == ["Left out as unreadable: 1 file."]


@pytest.mark.slow
def test_the_report_reads_no_tar(atlas, tmp_path):
    shutil.copytree(atlas[0].path, tmp_path / "out", ignore=shutil.ignore_patterns("*.tar"))
    assert run_cli("report", atlas[0].path, tmp_path / "with.html").status == 0
    assert run_cli("report", tmp_path / "out", tmp_path / "without.html").status == 0
    assert (tmp_path / "without.html").read_bytes() == (tmp_path / "with.html").read_bytes()


def test_a_failed_write_leaves_the_old_page_and_nothing_else(atlas, tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (file := tmp_path / "page.html").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    ran = run_cli("report", atlas[0].path, file, "--overwrite")
    assert ran.status and f"Cannot write {file}: No space left" in ran.err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
