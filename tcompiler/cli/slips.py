"""A parser whose refusals say what was probably meant."""

import argparse
import difflib
from collections.abc import Iterable, Sequence
from typing import NoReturn


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"tcompiler: error: {message} (see {self.prog} --help)\n")

    def check_command(self, words: Sequence[str], commands: Iterable[str]) -> None:
        known = ", ".join(commands)
        if not words:
            self.error(f"name a COMMAND: {known}")
        if not words[0].startswith("-"):
            hint = _guess(words[0], commands) or f"; the commands are {known}"
            self.error(f"unknown command {words[0]!r}{hint}")

    def check_flags(self, words: Sequence[str]) -> None:
        """argparse would first miss the flag that was meant, or take its value for an operand."""
        known = self._option_string_actions
        for word in words:
            if word in ("--", "-h", "--help"):
                return
            flag = word.partition("=")[0]
            if flag.startswith("--") and " " not in word and flag not in known:
                self.error(f"unknown flag {flag}{_guess(flag, known)}")


def _guess(word: str, known: Iterable[str]) -> str:
    bare = {name.lstrip("-"): name for name in known}
    close = difflib.get_close_matches(word.lstrip("-").lower(), bare, 1)
    return f"; did you mean {bare[close[0]]}?" if close else ""
