"""What was found, as Markdown and as a short summary."""

import enum
import re
import textwrap
from dataclasses import dataclass, field

DETAIL_LINES = 120


class Verdict(enum.Enum):
    PASSED = "passed"
    FAILED = "FAILED"
    UNPROVEN = "unproven"
    MEASURED = "measured"


@dataclass(frozen=True)
class Result:
    section: str
    name: str
    verdict: Verdict
    found: str

    def __str__(self) -> str:
        return _printable(f"{self.verdict.value:8} {self.section}: {self.name}: {self.found}")


@dataclass
class Report:
    heading: str = ""
    took_s: float = 0.0
    results: list[Result] = field(default_factory=list)
    # Section, title and text.
    details: list[tuple[str, str, str]] = field(default_factory=list)

    def add(self, result: Result) -> None:
        self.results.append(result)
        print(result, flush=True)

    def has_failures(self) -> bool:
        return any(result.verdict is Verdict.FAILED for result in self.results)

    def _title(self) -> str:
        return f"{self.heading} Took {self.took_s:.0f} s."

    def _sections(self) -> dict[str, list[Result]]:
        sections: dict[str, list[Result]] = {}
        for result in self.results:
            sections.setdefault(result.section, []).append(result)
        return sections

    def summary(self) -> str:
        lines = [f"{name}: {_tally(results)}" for name, results in self._sections().items()]
        short = [Verdict.FAILED, Verdict.UNPROVEN]
        lines += [str(result)[:200] for result in self.results if result.verdict in short]
        return "\n".join([_printable(self._title()), *lines])

    def markdown(self) -> str:
        parts = ["# gpu-check", _inline(self._title()), f"{_tally(self.results)}."]
        for section, results in self._sections().items():
            rows = [
                f"| {_inline(r.name)} | {r.verdict.value} | {_inline(r.found)} |" for r in results
            ]
            parts += [
                f"## {section}",
                "\n".join(["| case | verdict | found |", "|---|---|---|", *rows]),
            ]
            for _, title, text in (detail for detail in self.details if detail[0] == section):
                lines = [_printable(line) for line in text.splitlines()]
                if (left_out := len(lines) - DETAIL_LINES) > 0:
                    lines[DETAIL_LINES // 2 : -DETAIL_LINES // 2] = [f"[{left_out} lines left out]"]
                parts += [f"{_inline(title)}:", textwrap.indent("\n".join(lines), "    ")]
        return "\n\n".join(parts) + "\n"


def _tally(results: list[Result]) -> str:
    counts = {verdict: sum(result.verdict is verdict for result in results) for verdict in Verdict}
    return ", ".join(f"{count} {verdict.value}" for verdict, count in counts.items() if count)


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _inline(text: str) -> str:
    return re.sub(r"[\\`*_|<>\[\]&~]", r"\\\g<0>", _printable(text))
