from runtime.system.lazy_package import defer_init


def test_a_packages_init_runs_only_when_something_of_its_own_is_used(tmp_path, monkeypatch, capsys):
    (folder := tmp_path / "outer" / "slow").mkdir(parents=True)
    (folder / "__init__.py").write_text("print('ran')\nanswer = 42")
    (folder / "part.py").write_text("small = 1")
    monkeypatch.syspath_prepend(tmp_path)
    defer_init("outer.slow")

    from outer.slow import part

    assert part.small == 1 and capsys.readouterr().out == ""

    from outer.slow import answer

    assert answer == 42 and capsys.readouterr().out == "ran\n"
