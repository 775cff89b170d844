"""The kit's runner, on parts that fail, crash and hang; and its guards over users' files."""

import os
import subprocess
import time
from pathlib import Path

import pytest
from kit import runner
from kit.part import Part
from kit.parts import MACHINE, PARTS
from kit.settings import Settings

BENCHMARK = Path(__file__).parents[1]
BODIES = {
    "passing": "task.say('all is well')",
    "failing": "raise ValueError('the cause')",
    "crashing": "os.abort()",
    "skipping": "return Verdict.SKIPPED",
    "unusable": "return Verdict.UNUSABLE",
    "hanging": """task.say('before the hang')
    child = subprocess.Popen(['sh', '-c', 'trap "" TERM; sleep 600'])
    (task.settings.work / 'child').write_text(str(child.pid))
    child.wait()""",
}


def run(folder: Path, patch: pytest.MonkeyPatch, *names: str) -> tuple[int, str]:
    patch.setenv("PYTHONPATH", f"{BENCHMARK}:{folder}")
    head = "import os, subprocess\nfrom kit.part import Verdict\ndef run(task):\n    "
    for name in names:
        (folder / f"{name}.py").write_text(head + BODIES[name])
    parts = [Part(it, it, 5 if it == "hanging" else 600, it, f"{it}.log") for it in names]
    settings = Settings("cpu", True, 1, folder, folder, 0, folder, work=folder)
    runner.prepare(folder / "out", parts)
    status = runner.run(parts, settings, folder / "out")
    return status, (folder / "out" / "summary.md").read_text()


def is_alive(process: str) -> bool:
    try:
        return Path(f"/proc/{process}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False


def test_a_failure_a_crash_and_a_hang_do_not_stop_the_rest(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    status, summary = run(tmp_path, monkeypatch, "failing", "crashing", "hanging", "passing")
    assert status == 1
    rows = "failing | **failed**", "crashing | **failed**", "hanging | **timed out**"
    for text in (*rows, "passing | passed", "before the hang", "all is well"):
        assert text in summary
    assert "ValueError: the cause" in (tmp_path / "out" / "failing.log").read_text()
    deadline = time.monotonic() + 60
    while is_alive((tmp_path / "child").read_text()):
        assert time.monotonic() < deadline, "the hanging part's child lives on"
        time.sleep(0.01)


def test_a_skipped_part_is_no_failure(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    status, summary = run(tmp_path, monkeypatch, "skipping", "passing")
    assert status == 0 and "skipping | skipped" in summary


def test_an_unusable_machine_ends_the_run(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    status, summary = run(tmp_path, monkeypatch, "unusable", "passing")
    assert status == 2 and "passing | not run" in summary


def test_a_run_takes_under_eight_minutes_and_leaves_at_most_eight_files() -> None:
    parts = [MACHINE, *PARTS]
    # The launcher and `nvidia-smi` come before the parts.
    assert 15 + sum(part.seconds + runner.GRACE_SECONDS for part in parts) < 8 * 60
    assert len({runner.SUMMARY, *(part.log for part in parts)}) <= 8


def test_only_an_earlier_runs_files_are_replaced(tmp_path: Path) -> None:
    (tmp_path / "notes").write_text("mine")
    (tmp_path / "check.log").write_text("mine")
    with pytest.raises(FileExistsError, match="check.log is in the way"):
        runner.prepare(tmp_path, PARTS)
    assert (tmp_path / "check.log").read_text() == "mine"
    (tmp_path / "summary.md").write_text(runner.HEADING + "an earlier run")
    runner.prepare(tmp_path, PARTS)
    assert sorted(os.listdir(tmp_path)) == ["notes", "summary.md"]


@pytest.mark.parametrize("name", [".", "VERSION"])
def test_bundle_leaves_alone_what_is_not_a_kit(tmp_path: Path, name: str) -> None:
    (tmp_path / "VERSION").write_text("1.0\n")
    ran = subprocess.run([BENCHMARK / "bundle", tmp_path / name], capture_output=True, text=True)
    assert ran.returncode == 2 and str(tmp_path) in ran.stderr
    assert [it.read_text() for it in tmp_path.iterdir()] == ["1.0\n"]
