"""A file is removed or replaced only if the manifest shows that we wrote it, and it is unchanged."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nodulenet.core.errors import UsageError
from nodulenet.core.manifest import MANIFEST, Manifest

ACTIONS = ("write", "append", "remove", "remove all", "user writes", "user appends", "lose manifest", "damage manifest")
STEPS = st.lists(st.tuples(st.sampled_from(ACTIONS), st.sampled_from(["a.txt", "b.nii.gz", "sub/c"])), max_size=12)


def contents(folder):
    return [path.read_text() for path in folder.rglob("*") if path.is_file()]


@settings(max_examples=150)
@given(STEPS)
def test_whatever_a_user_wrote_survives_any_history(steps):
    with tempfile.TemporaryDirectory() as home:
        folder = Path(home, "out")
        manifest = Manifest(folder)
        users = {}
        for number, (action, name) in enumerate(steps):
            path, text = folder / name, f"<{number}>"
            path.parent.mkdir(parents=True, exist_ok=True)
            if action == "write":
                manifest.write_text(name, text)
                assert path.read_text() == text
            elif action == "append":
                manifest.append_text(name, text)
            elif action == "remove":
                manifest.remove(name)
            elif action == "remove all":
                manifest.remove_folder()
            elif action.startswith("user"):
                before = path.read_text() if path.exists() else ""
                if action == "user writes":
                    users = {each: None for each in users if each not in before}
                path.write_text(text if action == "user writes" else before + text)
                users[text] = None
            elif action == "lose manifest":
                (folder / MANIFEST).unlink(missing_ok=True)
            else:
                (folder / MANIFEST).write_text("{")
            assert all(any(each in content for content in contents(Path(home))) for each in users)


@pytest.mark.parametrize("renames", range(4))
def test_a_kill_during_a_write_leaves_the_file_ours(tmp_path, renames):
    manifest = Manifest(tmp_path)
    manifest.write_text("a.txt", "old")
    rename, left = os.replace, iter(range(renames))

    def until_killed(*paths):
        if next(left, None) is None:
            raise KeyboardInterrupt
        rename(*paths)

    with mock.patch("os.replace", until_killed), suppress(KeyboardInterrupt):
        manifest.write_text("a.txt", "new")
    manifest.write_text("a.txt", "newest")
    assert sorted(path.name for path in tmp_path.iterdir()) == [MANIFEST, "a.txt"]


def test_each_edited_version_is_kept_and_reported(tmp_path, caplog):
    manifest = Manifest(tmp_path)
    for version in ("first", "second"):
        manifest.write_text("mask.nii.gz", "ours")
        (tmp_path / "mask.nii.gz").write_text(version)
    manifest.remove("mask.nii.gz")
    kept = {path.name: path.read_text() for path in tmp_path.glob("mask*")}
    assert kept == {"mask.kept.nii.gz": "first", "mask.kept-2.nii.gz": "second"}
    assert all(name in caplog.text for name in kept)


def test_links_folders_and_inputs_are_in_the_way(tmp_path):
    manifest = Manifest(tmp_path)
    manifest.write_text("ours.csv", "ours")
    (tmp_path / "link").symlink_to(tmp_path / "nowhere")
    (tmp_path / "folder").mkdir()
    (tmp_path / "test").write_text("a script")
    for name in ("link", "folder", "test/froc.png"):
        with pytest.raises(UsageError, match=f"did not write {name.split('/')[0]}"):
            manifest.check_free([name, "ours.csv"])
    (tmp_path / "alias.csv").symlink_to(tmp_path / "ours.csv")
    with pytest.raises(UsageError, match="input would be replaced"):
        manifest.check_free(["ours.csv"], [tmp_path / "alias.csv"])
