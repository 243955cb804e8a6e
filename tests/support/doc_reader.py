"""Follows a page of the docs as a user does: types its commands, and compares what comes back."""

import os
import re
import signal
import subprocess

from doc_pages import code_blocks, commands, shell_environment
from harness import TIMEOUT

NUMBER = r"[-.0-9a-f]+(?:[num]s|K)?"


def pattern_of(shown):
    """`...` stands for any text, and a number or a hash for any other, since those vary with the machine."""
    pieces = re.split(r"(\.\.\.|[0-9a-f]{32}|-?\d+(?:\.\d+)?(?:[num]s|K)?| +)", shown.strip())
    holes = [".*" if hole == "..." else r"\s+" if hole.isspace() else NUMBER for hole in pieces[1::2]]
    return "".join(re.escape(text) + hole for text, hole in zip(pieces[::2], [*holes, ""], strict=True))


def by_page(readme, *others):
    """Each function follows the page that it is named after."""
    return {"../README.md": readme} | {each.__name__.replace("_", "-") + ".md": each for each in others}


class Rehearsal:
    """Only finds each command, so that a machine with no GPU notices when a page and its test part."""

    def __init__(self, page):
        self.page = page
        self.left = commands(page)
        self.failures = []

    def block(self, language, index=0):
        return [each for listed in code_blocks(self.page, language).values() for each in listed][index]

    def take(self, part):
        """The next command that contains `part`, with its output."""
        found = next((each for each in self.left if part in each[0]), None)
        assert found, f"{self.page} has no further command with {part!r}"
        self.left.remove(found)
        return found

    def run(self, part, *patterns, fill=None, as_shown=True, **keywords):
        """Runs a command of the page. `fill` replaces its placeholders."""
        command, shown = self.take(part)
        for placeholder, text in (fill or {}).items():
            assert placeholder in command, f"{command!r} has no {placeholder!r}"
            command = command.replace(placeholder, text)
        self.shell(command, *patterns, *map(pattern_of, shown if as_shown else []), **keywords)

    def shell(self, command, *patterns, status=0, stdin=""):
        pass

    def write(self, name, text):
        pass

    def link(self, name, target):
        self.shell(f"ln -s '{target}' {name}")

    def query(self, log, question, answer):
        """Asks jq about the list of a log's launches."""
        self.shell(f"""jq -sc 'map(select(.type == "launch")) | {question}' {log}""", f"^{answer}$")

    def finish(self):
        assert not self.failures, f"{self.page}:\n\n" + "\n\n".join(self.failures)


class Reader(Rehearsal):
    """Really runs them. A failure is kept for the end, so that the page's other commands still run."""

    def __init__(self, page, tracer):
        super().__init__(page)
        self.tracer = tracer

    def write(self, name, text):
        (self.tracer.folder / name).write_text(text)

    def shell(self, command, *patterns, status=0, stdin=""):
        """Each pattern must be in what the command prints, on either stream. `status=None` takes any."""
        words, env = ["bash", "-o", "pipefail", "-c", command], shell_environment(self.tracer)
        process = self.tracer.popen(
            words, env, stderr=subprocess.STDOUT, errors="replace", start_new_session=True
        )
        try:
            output, _ = process.communicate(stdin, TIMEOUT)
        except subprocess.TimeoutExpired as hang:
            os.killpg(process.pid, signal.SIGKILL)
            output = (hang.output or b"").decode(errors="replace") + "\n(it hung)"
        faults = [] if status in (process.wait(), None) else [f"status {process.returncode}, not {status}"]
        faults += [f"no match for {each}" for each in patterns if not re.search(each, output, re.M)]
        excerpt = output if len(output) < 4000 else f"{output[:2000]}\n...\n{output[-2000:]}"
        print(f"$ {command}\n{excerpt}")
        if faults:
            self.failures.append(
                "\n".join([f"$ {command}", *(f"FAILED: {each}" for each in faults), excerpt])
            )
