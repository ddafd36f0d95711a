"""Settings, their overrides, and the selection of device and precision."""

import msgspec
import pytest

from aggnn.config import PRESETS, DetectorKind, Settings, apply_overrides, flatten_settings, read_overrides
from aggnn.errors import InputError
from aggnn.runtime.device_config import DeviceConfig

TOML = b'seed = 3\n[graph]\nrank = "full"\n[vision]\nreductions = [16, 32]\n'


@pytest.mark.parametrize(
    "text",
    [TOML, b"\xef\xbb\xbf" + TOML, TOML.replace(b"\n", b"\r\n\r\n"), TOML.replace(b"= 3", b'= "3"')],
)
def test_settings_file_ignores_bom_line_endings_and_quoting(text, tmp_path):
    (tmp_path / "s.toml").write_bytes(text)
    settings = apply_overrides(PRESETS["fast"], read_overrides(tmp_path / "s.toml"))
    assert (settings.seed, settings.graph.rank, settings.vision.reductions) == (3, "full", (16, 32))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"[graph]\nhiden = 3", "'graph.hiden'; the closest is 'graph.hidden'"),
        (b"[graph]\nhidden = 0", "graph.hidden: expected `int` >= 1"),
        (b"[graph_stage]\nlearning_rate = nan", "graph_stage.learning_rate"),
        (b'[vision]\nbackbone = "hf-hub:someone/model"', "vision.backbone"),
        (b"seed = ", "Invalid value"),
        ("seed = 1".encode("utf-16"), "not UTF-8"),
    ],
)
def test_invalid_setting_error_names_file_and_key(text, message, tmp_path):
    (tmp_path / "s.toml").write_bytes(text)
    with pytest.raises(InputError, match=f"s.toml: .*{message}"):
        read_overrides(tmp_path / "s.toml")


@pytest.mark.parametrize(("capability", "precision"), [((7, 5), "fp16"), ((8, 6), "bf16")])
def test_precision_follows_compute_capability(capability, precision, monkeypatch):
    monkeypatch.setattr("aggnn.runtime.gpu_support.diagnose_gpu", lambda _: None)
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda _: capability)
    assert DeviceConfig.from_options("cuda").precision == precision


@pytest.mark.parametrize("device", ["gpu", "cuda:x", "cuda:99"])
def test_unavailable_device_is_rejected(device):
    with pytest.raises(InputError, match=device):
        DeviceConfig.from_options(device)


@pytest.mark.parametrize(
    ("option", "kind", "name"),
    [
        (True, DetectorKind.FASTER_RCNN, ""),
        (False, DetectorKind.NONE, ""),
        ("a/b", DetectorKind.OPEN_VOCABULARY, "a/b"),
    ],
)
def test_detector_option_has_kind_and_name_and_is_stored_unchanged(option, kind, name):
    settings = apply_overrides(PRESETS["fast"], {"vision.detector": option})
    assert (settings.vision.detector_kind, settings.vision.detector_name) == (kind, name)
    assert msgspec.to_builtins(settings)["vision"]["detector"] == option


def test_every_setting_has_a_description():
    for name in flatten_settings(Settings()):
        info = msgspec.inspect.type_info(Settings)
        for key in name.split("."):
            info = next(field.type for field in info.fields if field.name == key)
        assert info.extra_json_schema["description"].endswith("."), name
