import os

import pytest

import dataworkers as dw
from dataworkers.images import Decode, Folder


@pytest.fixture
def files(tmp_path):
    for name in ("dog/1.png", "cat/2.JPG", "cat/10.jpg", "cat/notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    return tmp_path


def test_it_gives_bytes_and_labels(files):
    folder = Folder(files)
    assert folder.classes == ["cat", "dog"] and folder.class_to_idx == {"cat": 0, "dog": 1}
    images, labels = dw.Loader(folder, 3, workers=0).get()
    assert images == [b"cat/10.jpg", b"cat/2.JPG", b"dog/1.png"] and labels.tolist() == [0, 0, 1]
    assert list(Folder(files, len)) == [(10, 0), (9, 0), (9, 1)]


def test_a_folder_without_images_is_explained(files):
    with pytest.raises(FileNotFoundError, match=r"there is no folder .*absent"):
        Folder(files / "absent")
    with pytest.raises(FileNotFoundError, match="has no subfolders"):
        Folder(files / "cat")
    (files / "empty").mkdir()
    with pytest.raises(FileNotFoundError, match="empty' counts as a class"):
        Folder(files)


def test_a_subfolder_that_cannot_be_listed_is_not_left_out(files, monkeypatch):
    def scandir(path, real=os.scandir):
        if str(path).endswith("locked"):
            raise PermissionError(path)
        return real(path)

    (files / "cat" / "locked").mkdir()
    monkeypatch.setattr(os, "scandir", scandir)
    with pytest.raises(PermissionError, match="locked"):
        Folder(files)


def test_hidden_files_and_other_images_are_warned_of(files, caplog):
    Folder(files)
    assert not caplog.text
    (files / "cat/._2.jpg").touch()
    (files / "dog/3.gif").touch()
    assert len(Folder(files)) == 4
    assert "._2.jpg" in caplog.text and "3.gif" in caplog.text


def test_a_cache_is_not_used_for_other_labels_or_another_transform(root, tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")

    def labels(max_side):
        cached = dw.Cached(Folder(root, Decode(max_side)), 1e9, cache)
        return [label for _, label in dw.Loader(cached)]

    assert labels(500) == labels(500) == labels(600) == [0] * 4 + [1] * 4
    (root / "a/3.jpg").rename(root / "b/3.jpg")
    assert labels(500) == [0] * 3 + [1] * 5
    assert len(list(cache.iterdir())) == 3
