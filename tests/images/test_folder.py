import os

import pytest
from support import installed

import dataworkers as dw
from dataworkers.images import Decode, Folder

installed("PIL")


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


def test_hidden_entries_are_neither_classes_nor_images(files):
    before = Folder(files)
    for name in (".ipynb_checkpoints/1.jpg", "cat/.ipynb_checkpoints/2.jpg", "cat/._2.jpg"):
        (files / name).parent.mkdir(exist_ok=True)
        (files / name).touch()
    after = Folder(files)
    assert (after.classes, after.samples) == (["cat", "dog"], before.samples)


def test_every_image_format_is_read(tmp_path, photograph):
    (tmp_path / "a").mkdir()
    for name in ("1.gif", "2.jfif", "3.avif", "4.TGA", "5.jp2"):
        photograph.resize((8, 6)).save(tmp_path / "a" / name)
    for name in ("notes.pdf", "features.h5", "clip.mpg"):
        (tmp_path / "a" / name).touch()
    ((images, _),) = dw.Loader(Folder(tmp_path), 8, map=Decode())
    assert images.shape == (5, 6, 8, 3)


def test_a_cache_is_not_used_for_other_labels_or_another_transform(root, tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")

    def labels(max_side):
        cached = dw.Cached(Folder(root, Decode(max_side)), 1e9, cache)
        return [label for _, label in dw.Loader(cached)]

    assert labels(500) == labels(500) == labels(600) == [0] * 4 + [1] * 4
    (root / "a/3.jpg").rename(root / "b/3.jpg")
    assert labels(500) == [0] * 3 + [1] * 5
    assert len(list(cache.iterdir())) == 3
