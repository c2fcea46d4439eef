"""`embeddings.npz`: a feature vector for each finding."""

from pathlib import Path

import numpy as np

from nodulenet.core.errors import ModelError
from nodulenet.reporting.result import NotWritten, Result


def write_embeddings(result: Result, path: Path) -> None:
    """With the arrays `embeddings[K, C]`, `label[K]` and `id[K]`."""
    if result.scan is None or result.detector is None:
        raise NotWritten("The scan or the detector is not available, so no embeddings were written.")
    findings = result.findings
    try:
        vectors = result.detector().embed(result.scan, findings)
    except ModelError as error:
        raise NotWritten(f"No embeddings were written. {error}") from error
    labels = np.array([nodule.label for nodule in findings], int)
    np.savez(path, embeddings=vectors, label=labels, id=np.array([nodule.id for nodule in findings], str))
