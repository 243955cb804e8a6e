"""The man page and the completions, as they are installed, in the programs that read them."""

import os
import pty
import re
import select
import subprocess

import pytest

from harness import KSPY, PREFIX, TIMEOUT


def help_of(*command):
    return subprocess.check_output([KSPY, *command, "--help"], text=True)


def commands():
    return re.findall(r"^  ([a-z]+)  ", help_of(), re.MULTILINE)


def options_of(command):
    return set(re.findall(r"^ +(?:-\w, *)?(--[a-z-]+)", help_of(command), re.MULTILINE))


def test_the_man_page_has_every_option_and_example(tracer):
    env = {"MANPATH": str(PREFIX / "share/man"), "MANWIDTH": "200", "LC_ALL": "C.UTF-8"}
    page = tracer.untraced(["man", "--warnings=w", "kspy"], env)
    assert page.stderr == ""
    sections = dict(re.findall(r"^   kspy (\w+)\n(.*?)(?=^ {0,3}\S)", page.stdout, re.MULTILINE | re.DOTALL))
    assert list(sections) == commands()
    for command, text in sections.items():
        assert options_of(command) - {"--help"} <= set(re.findall(r"--[a-z-]+", text))
        for example in re.findall(r"^  kspy .*", help_of(command), re.MULTILINE):
            assert example in text
    assert "--max-size SIZE  (KSPY_MAX_SIZE)" in sections["run"]


# Each has Ctrl-T print the line that is being edited, between markers, and clear it.
BASH = r"""bind -x '"\C-t": echo "<""<$READLINE_LINE>"">"; READLINE_LINE='"""
ZSH = (
    r"""show() { print -r -- "<""<$BUFFER>"">"; BUFFER=; zle accept-line }; zle -N show; bindkey '^T' show"""
)
COMPINIT = "autoload compinit; compinit -uD"
SHELLS = {
    "bash": ("bash --norc", f"{BASH}; source <(kspy completion bash)"),
    "bash-completion": ("bash --norc", f"{BASH}; source /usr/share/bash-completion/bash_completion"),
    "zsh": ("zsh -f", f"{ZSH}; {COMPINIT}; source <(kspy completion zsh)"),
    "zsh fpath": ("zsh -f", f"{ZSH}; fpath+=($XDG_DATA_DIRS/zsh/site-functions); {COMPINIT}"),
}


class Terminal:
    def __init__(self, command, setup, folder):
        self.fd, other_end = pty.openpty()
        env = {"PATH": f"{KSPY.parent}:/usr/bin:/bin", "TERM": "xterm", "HOME": str(folder), "PS1": "ready$ "}
        env["XDG_DATA_DIRS"] = str(PREFIX / "share")
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), other_end)
        self.shell = subprocess.Popen(["setsid", "--ctty", *command.split()], env=env, cwd=folder, **streams)
        os.close(other_end)
        self.exchange("", "ready")
        self.exchange(setup + '; PS1=set""up\n', "setup")

    def exchange(self, keys, pattern):
        os.write(self.fd, keys.encode())
        shown = ""
        while not (match := re.search(pattern, shown, re.DOTALL)):
            assert select.select([self.fd], [], [], TIMEOUT)[0], shown
            shown += os.read(self.fd, 65536).decode(errors="replace")
        return match

    def complete(self, line):
        return self.exchange(line + "\t\x14", "<<(.*?)>>.*setup")[1].rstrip(" =")

    def close(self):
        self.shell.kill()
        self.shell.wait()
        os.close(self.fd)


@pytest.fixture(params=SHELLS)
def terminal(request, tmp_path):
    (tmp_path / "log one.jsonl").touch()
    (tmp_path / "saved").mkdir()
    (tmp_path / "saved.txt").touch()
    terminal = Terminal(*SHELLS[request.param], tmp_path)
    yield terminal
    terminal.close()


def test_tab_completes_values_files_and_the_program(terminal):
    log = r"log\ one.jsonl"
    cases = {
        "kspy sum": "kspy summary",
        "kspy export --format pl": "kspy export --format plan",
        "kspy run --args=fu": "kspy run --args=full",
        "kspy ctl 12 res": "kspy ctl 12 resume",
        "kspy summary first lo": f"kspy summary first {log}",
        "kspy run -fo lo": f"kspy run -fo {log}",
        "kspy run --values sa": "kspy run --values saved/",
        "kspy run --count lo": "kspy run --count lo",
        "kspy run --seq 1:9 --kernel=k whoam": "kspy run --seq 1:9 --kernel=k whoami",
        "kspy run --kernel at::native::add whoam": "kspy run --kernel at::native::add whoami",
        "kspy run --kernel=at::add --args=fu": "kspy run --kernel=at::add --args=full",
        "kspy run --seq=:9 --pause": "kspy run --seq=:9 --paused",
        "kspy run --seq 3: whoam": "kspy run --seq 3: whoami",
        "kspy run -o me@host whoam": "kspy run -o me@host whoami",
        "kspy run -ofoo whoam": "kspy run -ofoo whoami",
        "kspy run 2>errors whoam": "kspy run 2>errors whoami",
        "kspy show app k --ptx > lo": f"kspy show app k --ptx > {log}",
        "kspy show app k --ptx >lo": f"kspy show app k --ptx >{log}",
        "kspy run -- whoam": "kspy run -- whoami",
        "kspy run ./app lo": f"kspy run ./app {log}",
        "kspy run ./app --pause": "kspy run ./app --pause",
    }
    assert {line: terminal.complete(line) for line in cases} == cases


def test_tab_completes_every_option(terminal):
    for command in commands():
        options = options_of(command)
        assert "--help" in options
        for option in options:
            if sum(other.startswith(option[:-1]) for other in options) == 1:
                assert terminal.complete(f"kspy {command} {option[:-1]}") == f"kspy {command} {option}"
