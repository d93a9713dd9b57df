"""The benchmark that times today's code beside a release."""

import json
from pathlib import Path

import pytest

import ep_backends
from benchmarks import release

pytestmark = pytest.mark.slow
SMALL = ["--ranks=2", "--tokens=3"]


def run(folder, device, *options):
    with pytest.raises(SystemExit) as ended:
        release.app(["compare", str(folder), *SMALL, f"--device={device}", *options])
    return ended.value.code


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Today's code stands for the release."""
    monkeypatch.setattr(release, "SHAPES", dict.fromkeys(release.SHAPES, (256, 16, 128)))
    monkeypatch.syspath_prepend(Path(release.__file__).parents[1])
    (tmp_path / "ep_backends").symlink_to(Path(ep_backends.__file__).parent)
    return tmp_path


def test_both_sides_time_every_call(folder, device, capsys):
    assert run(folder, device, "--json") == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [it["call"] for it in rows] == list(release.SHAPES)
    assert min(it["speed-up"] for it in rows) > 0


def test_a_release_with_other_results_is_not_timed(folder, capsys):
    other_weights = "torch.rand = lambda *it, rand=torch.rand, **more: 2 * rand(*it, **more)"
    (folder / "sitecustomize.py").write_text(f"import torch\n{other_weights}\n")
    assert run(folder, "cpu", "--call=layer") != 0
    assert "the results differ" in capsys.readouterr().err


def test_a_folder_without_the_packages_is_refused(folder, capsys):
    (folder / "ep_backends").unlink()
    assert run(folder, "cpu") != 0
    assert "not installed" in capsys.readouterr().err
