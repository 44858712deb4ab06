import os

import pytest

import dataworkers as dw
from dataworkers.images import Folder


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
