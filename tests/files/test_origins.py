"""No output replaces an input, a store or a user's file, and none is left half-written for good."""

import os
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import oocgbm
from command_line import call, contents, error_of, succeeded, write_table
from oocgbm.files.output import atomic_output

QUICK = ["label=y", "num_iterations=2", "num_leaves=2", "verbosity=-1"]
PARAMS = dict(word.split("=") for word in QUICK)
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX links and names")


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_table("d.csv", rows=60)


@pytest.fixture
def files(tmp_path):
    """Inputs of every kind."""
    Path("parts").mkdir()
    for name in ("v.csv", "parts/1.csv", "m.report.json"):
        write_table(name, rows=60)
    Path("d.csv.weight").write_text("1\n" * 60)
    Path("numbers").write_text("".join(f"{row}\n" for row in range(60)))
    Path("my.conf").write_text("label=y\ndata=d.csv\ninput_model=model.txt\n")
    oocgbm.build_store("d.csv", "store", {"label": "y"})
    oocgbm.train(PARAMS, oocgbm.Dataset("store")).save_model("model.txt")


def test_a_command_refuses_an_output_that_would_do_harm(files, tmp_path):
    causes = {
        "train d.csv -o d.csv.weight": "the input d.csv.weight",
        "train d.csv -o d.csv.query": "side file",
        "train d.csv -o m2 valid=v.csv report=v.csv.init": "side file",
        "train parts -o parts/1.csv.weight": "side file",
        "train d.csv -o store/zarr.json": "the store",
        "train d.csv -o m2 checkpoint_dir=store/run": "the store",
        "train d.csv -o m valid=m.report.json": "the input m.report.json",
        "train d.csv -o m2 input_model=model.txt report=model.txt": "the input model.txt",
        "train d.csv -o checkpoint-00000002.oocgbm checkpoint_dir=.": "keeps for its own files",
        "train d.csv -o d.csv.bin save_binary=true": "two outputs",
        "train parts -o parts/model.txt": "part of the input parts",
        "train parts -o m2 checkpoint_dir=parts": "part of the input parts",
        "train parts -o m2 cache_dir=parts": "part of the input parts",
        "train v.* -o v.model": "part of the input v.*",
        "train d.csv* -o d.csv": "the input d.csv",
        "cv d.csv fold_file=numbers report=numbers": "the input numbers",
        "cv d.csv group_file=numbers report=numbers": "the input numbers",
        "bin d.csv -o store/inner": "the store",
        "bin d.csv -o d.csv.init": "side file",
        "bin parts -o parts/store": "part of the input parts",
        "predict model.txt d.csv -o d.csv.weight": "the input d.csv.weight",
        "predict model.txt d.csv -o d.csv.init": "raw_score",
        "predict model.txt parts/**/*.csv -o parts/out.csv": "part of the input",
        "inspect model.txt -o store/page.html": "the store",
        "config=my.conf task=predict output_result=my.conf": "the input my.conf",
    }
    before = contents(tmp_path), set(tmp_path.rglob("*"))
    for line, cause in causes.items():
        assert cause in error_of(call(*line.split())), line
        assert (contents(tmp_path), set(tmp_path.rglob("*"))) == before, line


def test_outputs_beside_the_inputs_are_written(files):
    succeeded(call("train", "parts/*.csv", "-o", "parts/model.txt", "checkpoint_dir=parts", *QUICK))
    succeeded(call("train", "d.csv", "-o", "model.txt", "input_model=model.txt", *QUICK))
    for _ in range(2):
        succeeded(call("predict", "model.txt", "v.csv", "-o", "v.csv.init", "raw_score=true"))
    oocgbm.Booster(model_file="model.txt").save_model("model.txt", num_iteration=3)
    assert oocgbm.Booster(model_file="model.txt").num_trees() == 3
    assert len(oocgbm.Dataset("v.csv", params=PARAMS).construct().get_init_score()) == 60


@posix_only
def test_links_do_not_hide_an_input(files, tmp_path):
    os.link("d.csv", "hard")
    for link, target in {"soft": "d.csv", "ahead": "d.csv.init", "inside": "store", "parts/2.csv": "../v.csv"}.items():
        os.symlink(target, link)
    before = contents(tmp_path)
    for data, output in [
        *(("d.csv", output) for output in ("hard", "soft", "ahead", "inside/model.txt")),
        ("soft", "d.csv"),
        ("soft", "soft.query"),
        ("parts", "v.csv"),
    ]:
        assert "would overwrite or alter" in error_of(call("train", data, "-o", output))
    assert contents(tmp_path) == before


def test_python_keeps_to_the_same_rules(files, tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path_factory.mktemp("scratch")))
    data = oocgbm.Dataset("d.csv", params=PARAMS).construct()
    booster = oocgbm.train(PARAMS, data.subset(range(50)), valid_sets=[data.create_valid("v.csv")])
    folds = oocgbm.cv(PARAMS, data, nfold=2, return_cvbooster=True)["cvbooster"]
    before = contents(tmp_path)
    monkeypatch.chdir("parts")
    for write in (
        booster.save_model,
        folds.save_model,
        data.save_binary,
        lambda path: oocgbm.build_store("../d.csv", path, {"label": "y"}),
        lambda path: oocgbm.train(PARAMS | {"report": path}, data),
        lambda path: oocgbm.cv(PARAMS | {"report": path}, oocgbm.Dataset("../d.csv")),
    ):
        for path in ("../d.csv", "../d.csv.weight", "../d.csv.query", "../store/zarr.json"):
            with pytest.raises(oocgbm.InputError, match="would overwrite or alter"):
                write(path)
    with pytest.raises(oocgbm.InputError, match=r"the input v\.csv"):
        booster.save_model("../v.csv")
    assert contents(tmp_path) == before


def test_a_finished_model_is_kept_when_its_name_is_refused(tmp_path):
    params, table = PARAMS | {"scratch_dir": "scratch"}, Path("d.csv").read_bytes()
    booster = oocgbm.train(params, oocgbm.Dataset("d.csv"))
    folds = oocgbm.cv(params, oocgbm.Dataset("d.csv"), nfold=2, return_cvbooster=True)["cvbooster"]
    names = ["d.csv", "absent/model.txt", "x" * 300 + "/model.txt"]
    for model, name in [*((booster, name) for name in names), (folds, "d.csv.weight")]:
        with pytest.raises(oocgbm.InputError, match="the model is kept in") as refusal:
            model.save_model(name)
        kept = Path(str(refusal.value).partition("the model is kept in ")[2])
        assert (kept.parent, kept.read_text()) == (tmp_path / "scratch", model.model_to_string())
        assert os.name != "posix" or not kept.stat().st_mode & 0o077
    assert Path("d.csv").read_bytes() == table


@pytest.mark.parametrize("root", ["", "local://{}/"])
def test_a_finished_model_may_go_beside_its_data(files, tmp_path, root):
    root = root.format(tmp_path.as_posix())
    Path("features-0123456789abcdef.arrow").touch()  # A store has such names, but this folder is none.
    for data, name in [("d.csv", "model.txt"), ("parts", "parts/_model.txt"), ("parts", "parts/model.txt")]:
        booster = oocgbm.train(PARAMS, oocgbm.Dataset(root + data))
        booster.save_model(root + name)
        assert Path(name).read_text() == booster.model_to_string()
    booster.save_model("parts/model.txt", num_iteration=1)
    assert oocgbm.Booster(model_file="parts/model.txt").num_trees() == 1
    assert "model.txt" in error_of(call("bin", "parts", "-o", "again", "label=y"))


def test_the_chunks_of_an_array_and_the_log_of_a_table_are_inputs():
    names = ["arrays/a.zarr/zarr.json", "arrays/a.zarr/c/0", "table/_delta_log/0.json", "table/1.parquet"]
    names += ["stream/_spark_metadata/0"]
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("{}")
    for name in names:
        assert "would overwrite or alter the input" in error_of(call("train", name.split("/")[0], "-o", name))


def test_what_a_broken_upload_left_goes_with_the_next_upload_of_that_file(tmp_path, monkeypatch):
    def upload(name):
        with atomic_output(f"local://{tmp_path.as_posix()}/out/{name}") as temporary:
            temporary.write_text(name)

    first, second = (f"{'a long name ' * 4}{number}" for number in (1, 2))
    with monkeypatch.context() as patch:
        patch.setattr("tempfile.tempdir", str(tmp_path))
        patch.delattr("fsspec.implementations.local.LocalFileSystem.mv")
        patch.delattr("fsspec.AbstractFileSystem.mv")
        for name in (first, second):
            with pytest.raises(oocgbm.StoreError):
                upload(name)
    upload(first)
    assert [path.read_text() for path in Path("out").glob(".*.partial")] == [second]
    assert Path("out", first).read_text() == first


def test_outputs_at_urls_keep_to_the_same_rules(tmp_path):
    import fsspec

    root = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").pipe_file(f"{root}/d.csv", Path("d.csv").read_bytes())
    oocgbm.build_store("d.csv", f"{root}/store", {"label": "y"})
    for data, output, cause in [
        ("d.csv", "d.csv.weight", "side file"),
        ("*.csv", "d.csv.query", "side file"),
        ("*.csv", "model.csv", "the input"),
        ("d.csv", "store/zarr.json", "the store"),
    ]:
        assert cause in error_of(call("train", f"{root}/{data}", "-o", f"{root}/{output}"))
    fsspec.filesystem("memory").pipe_file(f"{root}/run/.lock", b"mine")
    succeeded(call("train", f"{root}/*.csv", "-o", f"{root}/model.txt", f"checkpoint_dir={root}/run", *QUICK))
    assert fsspec.filesystem("memory").cat_file(f"{root}/run/.lock") == b"mine"


def test_only_a_report_is_replaced_by_the_default_report():
    report = Path("m.report.json")
    report.write_text('{"mine": 1}')
    assert "is left alone" in succeeded(call("train", "d.csv", "-o", "m", "label=y", "num_iterations=1")).stderr
    assert report.read_text() == '{"mine": 1}'
    report.unlink()
    for rounds in (1, 2):
        succeeded(call("train", "d.csv", "-o", "m", "label=y", f"num_iterations={rounds}"))
        assert f'"rounds": {rounds},' in report.read_text()


def test_a_user_s_files_stay_in_the_folders_that_a_run_is_given():
    names = [".lock", ".lock-holder", ".size", ".checkpoint-notes.partial", ".notes.0123abcd.partial"]
    names += ["checkpoint-00000002.set-aside", "in-use.lock", "last-used", "store.zarr"]
    folder = Path("mine")
    folder.mkdir()
    for name in names:
        (folder / name).write_text(name)
    (folder / "checkpoint-00000002.oocgbm").write_text("damaged")
    for folders in (["checkpoint_dir=mine", "scratch_dir=mine"], ["cache_dir=mine", "cache_size=1"]):
        succeeded(call("train", "d.csv", "-o", "mine/model.txt", *folders, *QUICK))
    assert [(folder / name).read_text() for name in names] == names
    assert (folder / "checkpoint-00000002.1.set-aside").read_text() == "damaged"


def predicted_ids(ids, output):
    features = {name: [0.0] * len(ids) for name in "abcd"}
    pq.write_table(pa.table({"id": ids, **features}), "ids.parquet")
    succeeded(call("predict", "model.txt", "ids.parquet", "-o", output, "id_column=id"))
    if output.endswith(".parquet"):
        return pq.read_table(output)["id"].to_pylist()
    return [line.split("\t")[0] for line in Path(output).read_text(encoding="utf-8").splitlines()]


def test_an_id_is_never_a_formula(files):
    spellings = {
        "=1+1": "'=1+1",
        "+1+1": "'+1+1",
        "-2+A1": "'-2+A1",
        "@SUM(A1)": "'@SUM(A1)",
        " =1": "' =1",
        '"=1"': '\'"=1"',
        "'=1": "''=1",
        "\t=1": r"\t=1",
        "a,=1+1;@b": "a,'=1+1;'@b",
        "\uff1d1": "'\uff1d1",
    }
    spellings |= {text: text for text in ("-5", "+1.5", "-.5e-3", "-1,5", "3,-4", "-", "a=b", "a-1", "o'clock", "")}
    for output in ("out.csv", "out.tsv"):
        assert predicted_ids(list(spellings), output) == list(spellings.values())
    assert predicted_ids(list(spellings), "out.parquet") == list(spellings)
    assert predicted_ids([-1.5, float("-inf")], "out.csv") == ["-1.5", "-inf"]


@posix_only
def test_a_name_cannot_forge_a_line_of_the_log():
    os.rename("d.csv", name := "d\nerror: forged.csv")
    result = call("bin", name, "-o", "store", "label=absent")
    assert len(error_of(result).splitlines()) == 1
    assert "\nerror:" not in succeeded(call("bin", name, "-o", "store", "label=y")).stderr


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("memory://b/data", "would be read as part of the input"),
        ("memory://b/data/*.csv", "would be read as part of the input"),
        ("memory://k:s@b/data/1.csv", "would overwrite or alter"),
    ],
)
def test_an_output_may_not_land_on_an_input(data, cause):
    assert cause in error_of(call("predict", "memory://b/m", data, "-o", "memory://b/data/1.csv"))
