"""What `Fit.diagnose` returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from dpyseg.analysis.tables import html_table
from dpyseg.preprocessing.exclusion import lazy_property

Direction = Literal["raise", "lower", "set"]


class Advice(NamedTuple):
    """A setting of the model or of `fit`, which way to change it, and a sentence that says so."""

    setting: str
    direction: Direction
    sentence: str

    @classmethod
    def to(cls, direction: Direction, setting: str, rest: str = "") -> Advice:
        return cls(setting, direction, f"{direction.capitalize()} {setting}{rest}.")


@dataclass(frozen=True)
class Finding:
    """The outcome of one check, with a sentence that explains it."""

    check: str
    status: Literal["ok", "problem", "not checked", "note"]
    message: str
    setting: str | None = None  #: what to change. Every problem names one.
    direction: Direction | None = None  #: which way; "set" is to a value that `message` gives

    @classmethod
    def problem(cls, check: str, fault: str, advice: Advice) -> Finding:
        """The message is the fault, and then the advice."""
        return cls(check, "problem", f"{fault} {advice.sentence}", advice.setting, advice.direction)


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """The findings of `Fit.diagnose`. Index it by the name of a check."""

    findings: tuple[Finding, ...]
    _estimate_pareto_k: Callable[[], float | None] | None = field(default=None, compare=False)

    @property
    def ok(self) -> bool:
        """Whether every check was made and passed."""
        return all(finding.status in ("ok", "note") for finding in self.findings)

    @property
    def problems(self) -> list[Finding]:
        """The findings to act on, with the likeliest cause of the others first."""
        return [finding for finding in self.findings if finding.status == "problem"]

    @lazy_property
    def pareto_k(self) -> float | None:
        """The tail of the guide's importance weights. It is estimated when first asked for."""
        return self._estimate_pareto_k() if self._estimate_pareto_k else None

    @property
    def importance(self) -> Finding:
        """A verdict on importance sampling only. It has no part in `ok`."""
        if self.pareto_k is None:
            reason = "Pareto k needs images, and a guide that draws every site."
            return Finding("importance", "not checked", reason)
        start = f"Pareto k is {self.pareto_k:.2f}, so"
        if self.pareto_k <= 0.7:
            return Finding("importance", "ok", f"{start} the guide's draws can be reweighted.")
        message = f"{start} use the guide's draws as they are, and unweighted."
        usual = "This is usual, and says nothing against the segments."
        return Finding("importance", "problem", f"{message} {usual}")

    def __getitem__(self, check: str) -> Finding:
        if check == "importance":
            return self.importance
        return {finding.check: finding for finding in self.findings}[check]

    def __repr__(self) -> str:
        return "\n".join(f"[{f.status}] {f.check}: {f.message}" for f in self.findings)

    def _repr_html_(self) -> str:
        rows = ([f.check, f.status, f.message] for f in self.findings)
        return html_table(["Check", "Status", "Finding"], rows, align="left")
