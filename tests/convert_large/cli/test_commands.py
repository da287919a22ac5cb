import io
import json
import os
import re
import shlex
import signal
import subprocess
import sys

import numpy as np
import pytest
from rich.console import Console

import convert_large
from convert_large.cli import arguments, commands, progress
from convert_large.pipeline import Advanced, Started
from tests import processes, reference
from tests.cases import INVALID, write_case
from tests.models import ROWS, chain, holding, model_of, save, weight

HOSTILE = "[bold red]x[/]\x1b[2J\x1b]0;title\x07\n:smile:\u202e"


@pytest.fixture
def cli(capsys):
    def run(*words):
        code = commands.run(arguments.parse(list(map(str, words))))
        return code, *capsys.readouterr()

    return run


def test_command_converts_and_summarises(source, out):
    result = processes.run(source, out, "--max-shard-size", "0.6 mb")
    assert (result.returncode, result.stderr) == (0, "")
    reference.assert_converted(source, out / "model.onnx")
    assert "model_2.onnx.data" in result.stdout
    assert re.search(r"w4 +2 +-200000", result.stdout)
    assert re.match(r"Wrote \S+: 1.5 MB -> 1.5 MB \(10\d%\)", result.stdout)


@pytest.mark.parametrize(
    ("flags", "kind", "check"),
    [
        ("--no-clip", "No weight was rounded", "verify"),
        ("--dtype fp16", "FP16 weights, and computes in FP16", "compare"),
        ("--dtype int8", "8-bit weights", "compare"),
    ],
)
def test_summary_says_what_came_out_and_gives_a_check_that_runs(flags, kind, check, cli, tmp_path):
    model = model_of(chain("h = MatMul x a \n y = MatMul h b"), [*map(weight, "ab")], *ROWS)
    source = save(model, tmp_path / "it's $HOME.onnx")
    lines = cli(source, tmp_path / "an output", *flags.split())[1].splitlines()
    program, *words = shlex.split(lines[2].removeprefix("To check it: "))
    assert (kind in lines[1], program, words[0]) == (True, "convert-large", check)
    assert cli(*words)[0] == 0


@pytest.mark.parametrize(
    ("given", "ours"),
    [
        ("q4", "--dtype int4."),
        ("q4f16", "--dtype int4 with --compute fp16"),
        ("Q8_0", "--dtype int8"),
        ("float16", "--dtype fp16"),
        ("fp32", "leave out --dtype"),
    ],
)
def test_other_tools_spellings_get_ours(given, ours, cli, source, out):
    assert ours in cli(source, out, "--dtype", given)[2]


def test_folder_gets_advice_that_fits_the_command(cli, source, out):
    cli(source, out)
    stderr = cli("compare", source, out)[2]
    assert (str(out / "model.onnx") in stderr, "batch" in stderr) == (True, False)
    assert "batch" in cli(source.parent, out)[2]


def test_nothing_is_folded_or_pushed_out_at_80_columns(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(Console, "is_terminal", True)
    monkeypatch.setenv("COLUMNS", "80")
    name = "layer." * 30 + "end"
    source = save(holding({name: np.full(999, -1e38, np.float32)}), tmp_path / "m.onnx")
    out = tmp_path / ("long" * 20)
    assert str(out / "m.onnx") in cli("batch", source, out)[1]
    assert re.search(r"\n  layer\S+\.\.\.\S+end +999", cli(source, out)[1])
    monkeypatch.setenv("TERM", "xterm")
    console = Console(file=io.StringIO(), force_terminal=True, width=80, color_system="standard")
    with progress.Progress(console) as display:
        display(Started(name, 282 * 10**9, 0))
        display(Advanced(name, 141 * 10**9, name, "m_0.onnx.data"))
    assert console.file.getvalue().count("━") >= 15


@pytest.mark.parametrize("name", INVALID)
def test_broken_model_gets_one_line(name, cli, tmp_path, out):
    code, stdout, stderr = cli(write_case(tmp_path, name), out)
    assert (code, stdout, stderr.count("\n")) == (1, "", 1)
    assert stderr.startswith("error: ")


@pytest.mark.parametrize(
    "flags",
    [
        "--max-shard-size 5G",
        "--workers 0",
        "--max-memory 1kB",
        "--naming x",
        "--clip-all --dtype fp16",
        "--no-split --size-threshold 1",
    ],
)
def test_bad_setting_names_its_flag(flags, cli, source, out):
    code, _, stderr = cli(source, out, *flags.split())
    assert (code, flags.split()[0] in stderr, out.exists()) == (2, True, False)


def test_json_quiet_dry_run_and_copy(cli, source, out, tmp_path):
    code, stdout, _ = cli(source, out, "--dry-run")
    assert (code, "Disk needed: 1.6 MB" in stdout, out.exists()) == (0, True, False)
    assert cli(source, out, "--quiet") == (0, "", "")
    report = json.loads(cli(source, out, "--json")[1])
    assert (report["ok"], report["effort"]["up_to_date"]) == (True, True)
    assert report["changed"][0] == {
        "tensor": "floor",
        "action": "clipped",
        "count": 1,
        "largest": -1e9,
        "reason": "",
        "error": 0,
        "norm": 0,
        "role": "mask",
    }
    assert json.loads(cli(tmp_path / "none.onnx", out, "--json")[1])["ok"] is False
    assert "only a copy" in cli(source, tmp_path / "copy", "--no-clip", "--no-split")[2]


def test_batch_and_verify_tell_failures_in_table_and_exit_code(cli, source, out, tmp_path):
    code, stdout, stderr = cli("batch", source, tmp_path / "lost.onnx", "--workers", 1, out)
    assert code == 1
    assert re.search(r"converted +1.5 MB -> 1.5 MB.*model\.onnx\n +failed .*lost\.onnx", stdout)
    assert "lost.onnx: No such file" in stderr
    assert cli("verify", out)[0] == 0
    with (out / "model_0.onnx.data").open("r+b") as file:
        file.write(b"oops")
    code, _, stderr = cli("verify", out)
    assert (code, "model_0.onnx.data is damaged in tensor 'w0'" in stderr) == (1, True)


def test_names_stay_text(tmp_path, out):
    source = save(holding({HOSTILE: np.full(999, 1e9, np.float32)}), tmp_path / "[red]重.onnx")
    environment = os.environ | {"FORCE_COLOR": "1", "COLUMNS": "200", "PYTHONIOENCODING": "ascii"}
    result = processes.run(source, out, env=environment)
    assert r"[bold red]x[/]\x1b[2J\x1b]0;title\x07\n:smile:\u202e" in result.stdout
    assert r"[red]\u91cd_0.onnx.data" in result.stdout
    assert "\x1b[2J" not in result.stdout + result.stderr


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_shows_bytes_rate_time_tensor_and_shard(terminal, monkeypatch):
    monkeypatch.setattr(progress, "LINE_SECONDS", 0)
    monkeypatch.setenv("TERM", "xterm")
    console = Console(file=io.StringIO(), force_terminal=terminal, width=120)
    with progress.Progress(console) as display:
        display(Started("m", 4 * 10**9, 0))
        display(Advanced("m", 10**9, HOSTILE, "m_0.onnx.data"))
    shown = console.file.getvalue()
    assert re.search(r"25%  1\.0 GB of 4\.0 GB  [\d.]+ .B/s  0:00:\d\d left", shown)
    assert r"[bold red]x[/]\x1b[2J" in shown
    assert "m_0.onnx.data" in shown
    assert ("\x1b" in shown) == terminal


def test_trace_has_every_read_compute_and_write(cli, source, out):
    assert cli(source, out, "--trace", out / "trace.json")[0] == 0
    events = json.loads((out / "trace.json").read_text())["traceEvents"]
    for activity, least in [("read", 1_500_000), ("compute", 1_506_004), ("write", 1_506_020)]:
        spans = [event for event in events if event["name"] == activity]
        assert sum(span["args"]["bytes"] for span in spans) == least
        assert any("w5" in span["args"]["tensor"] and span["dur"] > 0 for span in spans)
    assert {"wait for input", "thread_name"} <= {event["name"] for event in events}
    assert "not a trace" in cli(source, out, "--trace", source)[2]


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_signal_stops_even_a_stuck_run_and_says_how_to_resume(name, source, out):
    stuck = (
        "import time; from convert_large.stages import Clip; from convert_large.cli import main;"
        "Clip.process = lambda *_: (print(flush=True), time.sleep(600)); main()"
    )
    command = [sys.executable, "-c", stuck, source, out]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as run:
        run.stdout.readline()
        run.send_signal(getattr(signal, name))
        assert run.communicate(timeout=60)[1] == "Stopped. Run the same command again to resume.\n"
    assert run.returncode == 128 + getattr(signal, name)
    assert processes.run(source, out).returncode == 0


def test_version_and_help_load_no_heavy_library():
    result = processes.run("--version", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert result.stdout == f"convert-large {convert_large.__version__}\n"
    assert not re.search("numpy|onnx|rich", result.stderr)
