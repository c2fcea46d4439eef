import pytest
from support.paths import CONFIGS

from nodulenet.core.errors import UsageError
from nodulenet.io.config_file import load_config, save_config


def test_inheritance_overrides_and_relative_paths(tmp_path, monkeypatch):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/a.yaml").write_text("data: {root: scans}\ntrain: {steps: 5, batch_size: 3, amp: off}")
    (tmp_path / "b.yaml").write_text("base: base/a.yaml\ntrain: {steps: 7}")
    monkeypatch.chdir(tmp_path / "base")
    config = load_config(tmp_path / "b.yaml", ["train.learning_rate=1e-4", "data.cache=007", "model.depths=[1,1,1]"])
    assert (config.train.steps, config.train.batch_size, config.train.amp) == (7, 3, "off")
    assert (config.train.learning_rate, config.model.depths) == (1e-4, (1, 1, 1))
    assert (config.data.root, config.data.cache) == (tmp_path / "base/scans", tmp_path / "base/007")


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.yaml")), ids=lambda path: path.name)
def test_shipped_configs_survive_saving(tmp_path, path):
    save_config(tmp_path / "saved.yaml", load_config(path))
    assert load_config(tmp_path / "saved.yaml") == load_config(path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: {learning_rte: 1}", "did you mean 'train.learning_rate'"),
        ("batch_size: 4", "did you mean 'train.batch_size'"),
        ("train: {steps: -1}", "'train.steps' is -1"),
        ("model: {layer_norm: fuse}", "'fused', 'torch' or 'apex'"),
        ("model: {widths: [8, 8]}", "equally long"),
        ("seed: 1\nseed: 2", 'line 2: .*duplicate key "seed"'),
        ("base: c.yaml", "inherits from itself"),
        ("version: 4", "newer format"),
        ("[1, 2", "not valid YAML"),
    ],
)
def test_errors(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(UsageError, match=message):
        load_config(tmp_path / "c.yaml")


def test_numbers_are_those_of_yaml_1_2(tmp_path):
    (tmp_path / "a.yaml").write_text("seed: 030\ncredit: 2024-02-30\ntrain: {steps: 1e3}\ndata: {labels: '1e3'}")
    config = load_config(tmp_path / "a.yaml")
    assert (config.seed, config.credit, config.train.steps) == (30, "2024-02-30", 1000)
    save_config(tmp_path / "saved.yaml", config)
    assert load_config(tmp_path / "saved.yaml") == config


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: " + "[" * 5000 + "]" * 5000, "nested more than 50"),
        (BOMB, "more than 100,000 values"),
        ("seed: &a [*a]", "more than 100,000 values"),
        ("seed: " + "9" * 5000, "not valid YAML"),
        ("#" * 2**21, "larger than 1 MiB"),
    ],
    ids=["brackets", "aliases", "a circle", "digits", "size"],
)
def test_limits(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(UsageError, match=message):
        load_config(tmp_path / "a.yaml")
