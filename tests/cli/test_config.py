from pathlib import Path

import pytest

from command_line import call, error_of
from oocgbm.cli.config import parse_config
from oocgbm.errors import InputError
from oocgbm.params import Params


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def parsed(text, *words):
    Path("my.conf").write_bytes(text if isinstance(text, bytes) else text.encode())
    return parse_config(["config=my.conf", *words])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_file_saved_on_any_system_is_read(encoding, line_end, caplog):
    lines = [
        r'data = "C:\My Data\new\träin #1.csv"  # a comment with = and "quotes"',
        "",
        "  # num_leaves = 2",
        r"""valid_data = "D:\a b.csv", 'year=2024/c.csv',d.csv""",
        "\t'num_trees'\t=\t'7'#",
        r"model_out=C:\Program Files\model.txt",
        "is_training_metric = +",
        "interaction_constraints = [0,1],[2]",
        "input_model =",
    ]
    params = parsed(line_end.join(lines).encode(encoding))
    assert params == Params.parse(
        {
            "config": "my.conf",
            "data": r"C:\My Data\new\träin #1.csv",
            "valid": [r"D:\a b.csv", "year=2024/c.csv", "d.csv"],
            "num_iterations": 7,
            "output_model": r"C:\Program Files\model.txt",
            "is_provide_training_metric": True,
            "interaction_constraints": [[0, 1], [2]],
        }
    )
    assert not caplog.messages


def test_a_comment_may_be_in_any_encoding():
    assert parsed("data = a.csv # 训练数据".encode("gbk")).data == "a.csv"


def test_the_command_line_beats_the_file_under_any_alias(caplog):
    text = "data=a\nmax_bin=15\nmax_bin=31\nmin_data=9\nmin_data_in_leaf=4\nlearning_rate=0.2\nvalid=v\nsub_row=0.5"
    with pytest.warns(UserWarning, match="is ignored") as warned:
        params = parsed(text, "eta=0.3", 'data="b c"', "valid=", "subsample=0.7")
    assert (params.max_bin, params.min_data_in_leaf, params.learning_rate) == (15, 4, 0.3)
    assert (params.data, params.valid, params.bagging_fraction) == ("b c", (), 0.7)
    assert [str(warning.message).split()[0] for warning in warned] == ["min_data=9"]
    assert caplog.messages == ["max_bin=31 in my.conf, line 3 is ignored, because it is set earlier"]


def test_what_is_no_setting_is_a_warning(caplog):
    with pytest.warns(UserWarning, match="unknown parameter 'silent'"):
        assert parsed("data=a\nsilent=1\ntrain with few bins\nconfig=my.conf\nmax_bin=15").max_bin == 15
    assert caplog.messages == ["my.conf: ignored what is not key = value, on line 3"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("max_bin: 15", "my.conf, line 2: write max_bin = VALUE"),
        ("config=other.conf", "my.conf, line 2: a config file cannot name another"),
    ],
)
def test_a_setting_that_would_be_lost_is_refused(line, message):
    with pytest.raises(InputError, match=message):
        parsed(f"data=a\n{line}")


@pytest.mark.parametrize(
    ("text", "words", "notes"),
    [
        ("eta=-1", [], ["It is set in my.conf, line 1"]),
        ("objective=quantile\nalpha=2.0", [], ["It is set in my.conf, line 2"]),
        ("eta=0.5", ["eta=-1"], []),
    ],
)
def test_a_bad_value_is_traced_to_its_line(text, words, notes):
    with pytest.raises(InputError) as caught:
        parsed(text, *words)
    assert getattr(caught.value, "__notes__", []) == notes


def test_a_config_for_the_gpu_trainer_needs_no_change(caplog, recwarn):
    text = (
        "data=a\ndevice=gpu\ngpu_platform_id=1\ngpu_device_id=-1\ngpu_use_dp=true\nnum_gpu=1\ntwo_round=true\n"
        "histogram_pool_size=1024\ntree_learner=serial\nnum_machines=1\nlocal_listen_port=12400\n"
        "machine_list_file=mlist.txt\nmachines=a:1,b:1\nis_save_binary_file=false\nis_enable_sparse=true"
    )
    assert parsed(text) == Params.parse({"config": "my.conf", "data": "a", "device_type": "gpu", "gpu_platform_id": 1})
    assert (caplog.messages, recwarn.list) == ([], [])


def test_each_task_passes_over_the_parameters_of_the_others(caplog, recwarn):
    common = "data=a\ninput_model=m\nmax_bin=15\nseed=4\nraw_score=true\noutput_result=r\noutput_model=o\n"
    training = common + "boosting=dart\nlinear_tree=true\nnum_class=3\nrows=0:5\neta=1\nlearning_rate=2\nlabel=y"
    assert parsed(training, "task=test").given == {
        *("config", "task", "data", "input_model", "predict_raw_score", "output_result")
    }
    assert parsed(training, "task_type=save_binary").given == {
        *("config", "task", "data", "input_model", "max_bin", "seed", "label_column")
    }
    assert parsed(common + "pred_early_stop=true\nnfold=3").given == {
        *("config", "task", "data", "input_model", "max_bin", "seed", "output_model")
    }
    assert (caplog.messages, recwarn.list) == ([], [])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("config=absent.conf", "absent.conf: No such file"),
        ("config=binary.conf", "config=binary.conf is not a text file"),
        ("config=my.conf", "num_leaves=1: expected an integer from 2 to 131072. It is set in my.conf, line 2"),
        ("config=my.conf num_leaves = 3", "unexpected argument 'num_leaves'"),
        ("config=my.conf num_leaves=3 output_model=my.conf", "would overwrite"),
        ("config=my.conf task=convert_model", "task=convert_model: convert_model is not implemented"),
        ("task=convert_model", "convert_model is not implemented"),
        ("task=train", "task=train needs data=FILE"),
        ("task=predict data=a", "task=predict needs input_model=FILE"),
        ("task=predict data=a model_in=m parser_config_file=p", "parser_config_file=p is not implemented"),
        ("task=save_binary data=a parser_config_file=p", "parser_config_file=p is not implemented"),
        ("data=a num_gpu=2", "gpu_device_id=0,1"),
        ("data=a boosting=rf", "boosting=rf needs"),
        ("train a -o model config=my.conf", "config=my.conf does not apply to `oocgbm train`"),
        ("train a -o model model_out=other", "output_model=other does not apply"),
        ("train a -o model task=predict", "task=predict does not apply"),
    ],
)
def test_a_bad_config_is_an_error(line, message):
    Path("my.conf").write_text("data = a\nnum_leaves = 1\n")
    Path("binary.conf").write_bytes(bytes(9))
    assert message in error_of(call(*line.split()))
