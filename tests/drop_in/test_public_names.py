"""What `import oocgbm as lgb` finds."""

import inspect
import types

import lightgbm
import numpy as np
import pytest

import oocgbm
from oocgbm.runtime.progress import log


@pytest.mark.parametrize("name", lightgbm.__all__)
def test_lightgbms_names_are_there_and_its_functions_take_the_same_arguments(name):
    ours, theirs = getattr(oocgbm, name), getattr(lightgbm, name)
    assert inspect.isclass(ours) == inspect.isclass(theirs)
    if inspect.isfunction(theirs):
        assert inspect.getfullargspec(ours).args == inspect.getfullargspec(theirs).args


def test_lightgbms_modules_are_there():
    assert oocgbm.callback.early_stopping is oocgbm.early_stopping
    assert oocgbm.sklearn.LGBMRanker is oocgbm.LGBMRanker
    with pytest.raises(oocgbm.basic.LightGBMError):
        oocgbm.basic.Booster(model_str="no model")


def test_a_registered_logger_gets_the_log_and_standard_error_does_not(monkeypatch, capsys):
    for attribute, value in (("handlers", list(log.handlers)), ("propagate", True)):
        monkeypatch.setattr(log, attribute, value)
    replaced, lines, warnings = [], [], []
    oocgbm.register_logger(types.SimpleNamespace(info=replaced.append, warning=replaced.append))
    oocgbm.register_logger(types.SimpleNamespace(say=lines.append, warning=warnings.append), "say")
    data = oocgbm.Dataset(np.zeros((9, 1)), np.arange(9))
    oocgbm.train({"verbosity": 0}, data, 1, [data], callbacks=[oocgbm.log_evaluation()])
    assert (replaced, lines, capsys.readouterr().err) == ([], ["[1]\ttraining's l2: 6.66667"], "")
    assert "no split meets the requirements" in warnings[-1]
    with pytest.raises(TypeError, match="needs the methods"):
        oocgbm.register_logger(print)
