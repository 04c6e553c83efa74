import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from gradtx import demo


def run(monkeypatch, *args):
    monkeypatch.setattr(sys, "argv", ["demo", *map(str, args)])
    demo.main()


def test_demo_trains_on_any_bytes_and_saves_a_plot(tmp_path, monkeypatch, capsys):
    (tmp_path / "text").write_bytes((b"\xff\xfe\x00caf\xe9\r\n" * 40)[:330])
    run(monkeypatch, "--text", tmp_path / "text", "--steps", 12, "--plot", tmp_path / "plot.png")
    output = capsys.readouterr()
    assert all(name in output.out for name in demo.OPTIMIZERS)
    assert output.err.count("Compiled with") == 3
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("content", "message"), [(None, "cannot read"), (b"", "has 0 bytes"), (b"x" * 329, "at least 330")]
)
def test_missing_empty_or_short_file_gets_one_line(tmp_path, monkeypatch, content, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit, match=rf"^error: [^\n]*{message}[^\n]*$"):
        run(monkeypatch, "--text", tmp_path / "text")


@pytest.mark.slow
def test_wheel_holds_just_the_two_typed_packages(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, Path(__file__).parents[1]], check=True
    )
    names = zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist()
    assert {name.split("/")[0] for name in names if ".dist-info" not in name} == {"gradtx", "gradtx_adapters"}
    assert {"gradtx/py.typed", "gradtx_adapters/py.typed", "gradtx/execution/native_check.cpp"} <= set(names)
