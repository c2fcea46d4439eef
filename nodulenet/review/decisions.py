"""A scan's review, for programs to read."""

from dataclasses import dataclass
from pathlib import Path

from nodulenet.core.files import StrPath
from nodulenet.core.findings import Findings
from nodulenet.core.nodule import Nodule
from nodulenet.reporting.results.conclusions import Conclusion
from nodulenet.reporting.results.folder import conclusion_at
from nodulenet.reporting.results.reading import Item, Progress


@dataclass(frozen=True)
class Review:
    """What the model found in a scan, and what readers made of it."""

    findings: Findings  # the model's
    items: tuple[Item, ...]  # every finding with its verdict, rejected ones too
    progress: Progress
    warnings: tuple[str, ...]
    _conclusion: Conclusion

    @classmethod
    def load(cls, folder: StrPath) -> "Review":
        """From a scan's own folder among the results. Raises `DataError` if that is damaged."""
        conclusion = conclusion_at(Path(folder))
        reading = conclusion.readable
        return cls(conclusion.found, reading.items, reading.progress, reading.warnings, conclusion)

    def with_verdict(self, *verdicts: str) -> list[Nodule]:
        """The nodules that are `accepted`, `added`, `rejected` or `undecided`."""
        return self._conclusion.readable.with_verdict(*verdicts)

    def reviewed(self) -> Findings:
        """The findings after the decisions, compared and graded anew."""
        return self._conclusion.read
