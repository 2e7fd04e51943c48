import subprocess
import sys
from pathlib import Path


def test_the_demo_prints_a_few_lines_and_saves_its_plot(tmp_path):
    script = Path(__file__).parents[1] / "examples" / "demo.py"
    assert "benchmarks" not in script.read_text(encoding="utf-8")
    command = [sys.executable, script, "--tasks", "1", "--out", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    lines = (done.stdout + done.stderr).splitlines()
    assert len(lines) < 12
    assert sum("%" in line for line in lines) == 4
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")
