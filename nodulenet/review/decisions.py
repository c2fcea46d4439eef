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
        """Reads a scan's findings and the decisions on them.

        Args:
            folder: The scan's own folder among the results.

        Returns:
            The review. Raises `DataError` if the folder is damaged.
        """
        conclusion = conclusion_at(Path(folder))
        reading = conclusion.readable
        return cls(conclusion.found, reading.items, reading.progress, reading.warnings, conclusion)

    def with_verdict(self, *verdicts: str) -> list[Nodule]:
        """Selects nodules by the readers' verdicts.

        Args:
            *verdicts: Any of `accepted`, `added`, `rejected` and `undecided`.

        Returns:
            The nodules, as the readers have left them.
        """
        return self._conclusion.readable.with_verdict(*verdicts)

    def reviewed(self) -> Findings:
        """Applies the decisions.

        Returns:
            The findings without the rejected ones, compared and graded again.
        """
        return self._conclusion.read
