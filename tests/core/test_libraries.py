from dataworkers.core.libraries import is_users_module


def test_a_package_of_another_environment_on_the_path_is_a_library(tmp_path, monkeypatch):
    for name, folder in (("layered", tmp_path / "site-packages"), ("homemade", tmp_path / "src")):
        folder.mkdir()
        (folder / f"{name}.py").touch()
        monkeypatch.syspath_prepend(folder)
        __import__(name)
    assert is_users_module("homemade")
    assert not is_users_module("layered")
