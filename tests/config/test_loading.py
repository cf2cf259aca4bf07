import re

import pytest

from fedsap_app import InputError, load_settings
from fedsap_app.config.loading import presets, to_yaml
from fedsap_app.config.schema import Settings


def test_overrides_beat_the_file_and_the_file_beats_its_preset(tmp_path):
    file = tmp_path / "mine.yaml"
    file.write_text("preset: mnist\nrounds: 7\nseed: 5\ntrain.lr: 0.5\n")
    settings = load_settings(file, ["seed=9", "train.batch_size=4"])
    assert (settings.data.shots, settings.rounds, settings.seed) == (100, 7, 9)
    assert (settings.train.lr, settings.train.batch_size) == (0.5, 4)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(tmp_path, encoding):
    file = tmp_path / "windows.yaml"
    text = "train:\r\n  lr: 1e-3\r\ndata:\r\n  aliases:\r\n    NO: négatif\r\n    010: St. X\r\n"
    file.write_bytes(text.encode(encoding))
    settings = load_settings(file)
    assert settings.train.lr == 0.001
    assert settings.data.aliases == {"NO": "négatif", "010": "St. X"}


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("train.lrr=1", "Did you mean train.lr?"),
        ("lr=1", "Did you mean train.lr?"),
        ("method=fedprotto", "Did you mean fedproto?"),
        ("fedsap.ramp=cosin", "Did you mean cosine?"),
        ("model.name=resnet", "Did you mean resnet18?"),
        ("model=cnn", "model.name=cnn"),
        ("rounds=0", "rounds=0 is not valid"),
        ("train.lr=nan", "train.lr=nan is not valid"),
        ("participation=1.5", "less than or equal to 1"),
        ("rounds", "key=value"),
        ("method=fedlda", "frozen pretrained encoder"),
        ("model.frozen=true", "pretrained encoder"),
        ("quorum=2.5", "whole number"),
    ],
)
def test_a_mistake_names_its_remedy(override, expected):
    with pytest.raises(InputError, match=re.escape(expected)):
        load_settings(None, [override])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("rounds: 1\nrounds: 2\n", "line 2: rounds is set twice"),
        ("a:\n\tb: 1", "line 2"),
        ("- 1", "key: value"),
        ("", "key: value"),
    ],
)
def test_a_broken_file_is_named(tmp_path, text, expected):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(InputError, match=f"bad.yaml.*{expected}"):
        load_settings(tmp_path / "bad.yaml")


def test_methods_that_average_weights_refuse_mixed_models():
    with pytest.raises(InputError, match="same model"):
        load_settings(None, ["method=fedavg", "model.name=cnn,resnet18"])


@pytest.mark.parametrize("preset", presets())
def test_every_preset_survives_being_saved(tmp_path, preset):
    settings = load_settings(preset, ["data.aliases.a.b=null?"]).pinned()
    (tmp_path / "saved.yaml").write_text(to_yaml(settings))
    assert to_yaml(load_settings(tmp_path / "saved.yaml")) == to_yaml(settings)


@pytest.mark.parametrize(
    ("quorum", "asked", "needed"),
    [(None, 2, 2), (None, 3, 2), (0.5, 5, 3), ("1", 5, 1), ("1.0", 5, 5), (9, 5, 5)],
)
def test_quorum(quorum, asked, needed):
    sent = load_settings(None, {"quorum": quorum}).model_dump_json()
    assert Settings.model_validate_json(sent).replies_needed(asked) == needed


BOMB = "custom:\n  a0: &a0 [1,1,1,1,1,1,1,1]\n" + "".join(
    f"  a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 8)}]\n" for n in range(1, 12)
)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (BOMB, "aliases expanded"),
        ("custom: &a {x: *a}", "aliases expanded"),
        ("rounds: " + "[" * 5000 + "]" * 5000, "nested over 20"),
        ("a0: &a0 1\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(99)), "nested"),
        ("data: {alpha: 1e308}", r"data\.alpha=1e308"),
        ("train: {lr: 1e308}", r"train\.lr=1e308"),
        ("rounds: " + "9" * 40, "rounds=9"),
        ("rounds: !!int many", "tag"),
        ("model: {name: ''}", r"model\.name is empty"),
        ("model:\n  name:", r"model\.name is empty"),
        ("rounds: 2\nmethod:\u00a0fedproto", "line 2 has a no-break space"),
        ("data: {window: '9,1'}", "LOW,HIGH"),
    ],
    ids=range(12),
)
def test_a_hostile_or_mangled_file_is_refused_with_its_cause(tmp_path, text, expected):
    (tmp_path / "s.yaml").write_text(text)
    with pytest.raises(InputError, match=expected):
        load_settings(tmp_path / "s.yaml")


def test_capitals_and_modest_aliases_are_accepted(tmp_path):
    (tmp_path / "s.yaml").write_text("method: FEDPROTO\nrounds: &n 7\nclients: *n")
    settings = load_settings(tmp_path / "s.yaml")
    assert (settings.method, settings.clients) == ("fedproto", 7)
