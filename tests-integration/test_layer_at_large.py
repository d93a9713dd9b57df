"""`MoELayer` in the manual's script and in its benchmark."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import layer

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_the_manuals_script_outlives_a_killed_process(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/layer.md").read_text(), re.DOTALL)
    script = tmp_path / "lose_a_rank.py"
    script.write_text(blocks[0] + blocks[-1])
    output = subprocess.check_output([sys.executable, script], text=True, timeout=120)
    assert output.splitlines()[-1] == "['right', 'right', 'right', None, 'right']"


@pytest.mark.parametrize("command", ["parts", pytest.param("balance", marks=pytest.mark.slow)])
def test_the_benchmark_runs(command, device, capsys):
    small = ["--shape=64,32,16,4", "--tokens=64", "--ranks=4", f"--device={device}", "--json"]
    with pytest.raises(SystemExit, match="0"):
        layer.app([command, *small])
    (row,) = json.loads(capsys.readouterr().out)["rows"]
    assert min(row.values()) > 0
    if command == "balance":
        assert row["peak / mean, after"] < row["peak / mean"] / 2
