"""Whole outputs, to the byte, but for what varies between runs and builds.

After a change that is meant to show, UPDATE_GOLDEN=1 rewrites `expected`. Read the failures first.
"""

import difflib
import hashlib
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from harness import KSPY, PROGRAMS, TESTS

HERE = Path(__file__).parent
VARYING = {
    r'"(process|host|cubin_hash|code_hash|kspy)":"[^"]*"': r'"\1":"*"',
    r'"(\w*pid|tid|time_us|gpu_start_us|gpu_delay_ns|modified_us|registers)":-?\d+': r'"\1":0',
    r'("type":"graph_node".*"stream":)\w+': r"\g<1>0",
    r'"command":\[.*?\]': '"command":[]',
    r'("library":\{"path":"[^"]*"),"offset":\d+,"size":\d+': r"\1",
    r'("(cubin|ptx|file|loaded_by)":"[^"]*?)[0-9a-f]{12,}': r"\1*",
    r'"loaded_by":"[^"]*"': '"loaded_by":"*"',
    r'(cuda_driver\.py(:|","line":))\d+': r"\g<1>0",
    r"0x[57][0-9a-f]{11}\b": "ADDRESS",
    r'(?<="hex":")[0-9a-f]{10}[57][0-9a-f]0000': "ADDRESS",
    r"(rank \d+), [^ ,]+, pid": r"\1, HOST, pid",
    r"(process|pid) \d+": r"\1 N",
}
OPTIONS = [
    "",
    "--args full",
    "--args none",
    "--print",
    "--kernel tagged --exclude other",
    "--gemm",
    "--range forward",
    "--seq 2:5",
    "--skip 1 --every 2 --count 3",
    "--paused",
    "--last 3",
    "--max-size 12kB",
    "--stack --ops",
    "--time",
    "--values data",
    "--stats",
    "--sync",
    "--check-finite",
    "--check-inf",
    "--check-layouts",
    "--code code",
    "--memory",
    "--hash",
]
READERS = [
    "records",
    "print",
    "summary",
    "summary --json",
    *(f"summary --by {key}" for key in ("kernel", "caller", "op", "rank")),
    "kernels",
    "kernels --json",
    "export --format perfetto",
    "export --format dot --seq 0:300",
    "export --format plan",
]
LOGS = [
    *sorted(HERE.glob("logs/*")),
    *(TESTS / "data" / name for name in ("format1-origins.jsonl", "capture1")),
]
PAIRS = [
    "llama llama_again",
    "pairs pairs_changed",
    "stray_write stray_write_fixed",
    "llama llama_nan",
    "hang hang",
]


def check(name, text):
    zstandard = pytest.importorskip("zstandard")
    path = HERE / "expected" / (re.sub(r"\W+", "_", name).strip("_") + ".txt.zst")
    if os.environ.get("UPDATE_GOLDEN"):
        path.write_bytes(zstandard.compress(text.encode(), 12))
    expected = zstandard.decompress(path.read_bytes()).decode()
    if text != expected:
        lines = (each.replace(',"', ',\n"').splitlines() for each in around_first_change(expected, text))
        pytest.fail("\n".join(difflib.unified_diff(*lines, "expected", "found", lineterm="")), pytrace=False)


def around_first_change(*texts):
    start = len(os.path.commonprefix(texts))
    return [text[max(start - 500, 0) : start + 1500] for text in texts]


def steady(text, tracer):
    for folder, name in (tracer.folder, "."), (PROGRAMS, "PROGRAMS"), (TESTS, "TESTS"):
        text = text.replace(str(folder), name)
    for pattern, replacement in VARYING.items():
        text = re.sub(pattern, replacement, text)
    return text


def transcript(tracer, command):
    process = tracer.popen([KSPY, *command.split()], text=False)
    stdout, stderr = process.communicate()
    stdout = stdout.replace(bytes(tracer.folder), b".")
    shown = stdout.hex("\n", 32) if "perfetto" in command else stdout.decode()
    if len(shown) > 60_000:
        shown = f"{shown[:20_000]}... {hashlib.sha256(stdout).hexdigest()}\n"
    return f"$ kspy {command}\n{shown}{stderr.decode()}exit {process.returncode}\n"


def trace(mock, options):
    mock.env["MOCK_MAY_WAIT"] = "1"
    run = mock.kspy("run", *options.split(), sys.executable, "-S", HERE / "program.py")
    return findings_last(run.stdout) + findings_last(run.stderr)


def findings_last(text):
    """They are said and written after some time, so their place depends on the machine's speed."""
    is_finding = re.compile(r'\{"type":"finding"|kspy: (error: |advice: |  )').match
    return "".join(sorted(text.splitlines(keepends=True), key=lambda line: bool(is_finding(line))))


def without_pending(text):
    """A busy machine can make any call slow."""
    return re.sub(r'(?m)^\{"type":"pending".*\n', "", text)


@pytest.mark.parametrize("model", ["gpt2", "resnet"])
def test_the_log_of_an_event_corpus(tracer, model):
    tracer.untraced([PROGRAMS / "play_corpus", model, tracer.log])
    check(
        f"corpus {model}", re.sub(r'"(process|host|\w*pid|time_us|kspy)":[^,}]*', "", tracer.log.read_text())
    )


@pytest.mark.parametrize("options", OPTIONS)
def test_a_run(mock, options):
    text = without_pending(steady(trace(mock, options), mock))
    # These count the log's bytes, of which the paths and the host's name are a part.
    if "--max-size" in options:
        text = "\n".join(dict.fromkeys(re.findall(r'(?m)^\{"type":"(process|gap|end)"', text)))
    check(f"run {options}", text)


def test_a_capture_and_its_replay(mock):
    text = trace(mock, "--capture capture --seq 2:7") + (mock.folder / "capture/log.jsonl").read_text()
    text += transcript(mock, "replay capture") + transcript(mock, "replay --json capture")
    check("capture", without_pending(steady(re.sub(r'"memory[^"]*"', '"memory"', text), mock)))


@pytest.mark.parametrize("log", LOGS, ids=lambda log: log.name)
def test_every_reader(tracer, log):
    (shutil.copytree if log.is_dir() else shutil.copy)(log, tracer.folder / log.name)
    text = "".join(transcript(tracer, f"{reader} {log.name}") for reader in READERS[log.suffix == ".zst" :])
    check(f"readers {log.name.split('.')[0]}", text.replace(str(tracer.folder), "."))


@pytest.mark.parametrize("pair", PAIRS)
def test_diff(tracer, pair):
    shutil.copytree(HERE / "logs", tracer.folder, dirs_exist_ok=True)
    logs = " ".join(f"{name}.jsonl.zst" for name in pair.split())
    check(
        f"diff {pair}",
        "".join(transcript(tracer, f"diff {how} {logs}") for how in ("", "--json", "--strict")),
    )
