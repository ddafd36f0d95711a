"""Arguments of the wrong type, and repeated options."""

import inspect
import json
import os
import re
from io import BytesIO

import numpy as np
import pytest
import torch
import typer

import aggnn
from aggnn import api
from aggnn.cli.commands import app


class CustomPath(os.PathLike):
    def __init__(self, path):
        self.path = path

    def __fspath__(self):
        return os.fsencode(self.path)


@pytest.fixture(scope="module")
def predictor(stored_run):
    return aggnn.load(stored_run, "cpu")


@pytest.mark.parametrize("function", [aggnn.load, aggnn.train, aggnn.evaluate])
def test_every_parameter_rejects_other_types_by_name(function):
    parameters = inspect.signature(function).parameters
    names = parameters.keys() - {"options", "boxes", "names"}
    required = {name: "unused" for name in names if parameters[name].default is inspect.Parameter.empty}
    for name in names:
        for value in object(), [["a"]], b"a", 1j, np.zeros((2, 2)), "a\0":
            with pytest.raises(aggnn.InputError, match=rf"^{name}(\[0\])? must [^\n]+$"):
                function(**required | {name: value})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top": "5"}, "top must be an integer or None, got str '5'"),
        ({"top": True}, "top must be an integer or None, got bool True"),
        ({"top": 2.5}, "top must be an integer"),
        ({"min_score": [0.5]}, "min_score must be a number or None, got list [0.5]"),
        ({"all": "no"}, "all must be a bool, got str 'no'"),
        ({"classes": 3}, "classes must be a list, a string or None, got int 3"),
        ({"classes": ["cat", ["dog"]]}, "classes[1] must be a string, got list ['dog']"),
        ({"classes": {"cat": "dog"}}, "classes must be"),
        ({"names": [["cat"]]}, "names must be"),
    ],
)
def test_options_are_validated_wherever_they_are_passed(options, message, predictor, stored_run):
    for function in aggnn.load, predictor.predict, predictor.predict_all:
        with pytest.raises(aggnn.InputError, match=re.escape(message)):
            function(stored_run, **options)


def test_error_names_nested_setting():
    with pytest.raises(aggnn.InputError, match=re.escape("a key of config['graph'] must be a string, got int 1")):
        aggnn.train("unused", "unused", config={"graph": {1: 2}})


@pytest.mark.parametrize(
    "value",
    [None, 3, "", {"a.png": 1}, BytesIO(b"a"), [["a.png"]], [None], np.float32(1), torch.zeros(3, 4, 4, device="meta")],
)
def test_an_image_of_the_wrong_type_is_rejected_by_name(value, predictor):
    with pytest.raises(aggnn.InputError, match=r"^image(\[0\])? must"):
        predictor.predict(value)
    with pytest.raises(aggnn.InputError, match=r"^paths(\[0\])? must"):
        raise next(predictor.predict_all(value))


def test_numpy_scalars_and_path_likes_are_accepted(predictor, stored_run):
    path = stored_run / "photograph.png"
    options = {"top": np.int64(3), "min_score": torch.tensor(0.0), "all": np.False_}
    model = aggnn.load(CustomPath(stored_run), torch.device("cpu"), balance=np.float32(0), batch=np.uint8(2), **options)
    graph = model.predict(CustomPath(path), classes=np.array(["red circle"]))
    assert len(graph.relations) == 3 and graph == predictor.predict(path, top=3, classes="red circle")


def test_every_command_rejects_a_repeated_option(aggnn_command):
    for name, command in typer.main.get_command(app).commands.items():
        for option in command.params:
            if option.param_type_name == "option" and not option.multiple:
                first, second = option.opts[0], (option.secondary_opts or option.opts)[0]
                arguments = [first, second] if option.is_flag else [first, "1", f"{second}=2"]
                result = aggnn_command(name, *arguments)
                assert result.status == 2 and re.fullmatch(rf"error: {first}\S* was passed 2 times.*\n", result.err)


def test_classes_accumulate(aggnn_command, stored_run, monkeypatch):
    calls, load = [], api.load
    monkeypatch.setattr(api, "load", lambda *args, **kwargs: calls.append(kwargs["classes"]) or load(*args, **kwargs))
    arguments = "--classes", "red circle,Red Circle", "--classes", "blue square"
    assert json.loads(aggnn_command("predict", stored_run, stored_run / "photograph.png", *arguments).out)["objects"]
    assert calls == ["red circle,Red Circle,blue square"]
