"""The network and the registration give the same for the same voxels, so each runs once and is then replayed.

Tests of the application run the same few phantoms through the commands hundreds of times.
"""

import copy
import hashlib
from functools import partial

import numpy as np

from nodulenet import Detector
from nodulenet.followup import registration

_RECORDED = {}


def _once(key, make):
    if key not in _RECORDED:
        _RECORDED[key] = make()
    return _RECORDED[key]


def _digest(array):
    return hashlib.sha1(np.ascontiguousarray(array)).hexdigest(), array.shape


def _arguments_of(stages):
    if isinstance(stages, partial):
        return repr({name: np.asarray(value).tolist() for name, value in stages.keywords.items()})
    values = [cell.cell_contents for cell in stages.__closure__]
    return stages.__code__, repr([value for value in values if not isinstance(value, Detector)])


def replay_network(monkeypatch):
    load, run, register = Detector.load, Detector._run, registration.register

    def loaded(path=None, *arguments, **options):
        if path is not None:  # Tests damage, move and forbid their own files.
            return load(path, *arguments, **options)
        return _once(("bundled", arguments, repr(options)), lambda: load(path, *arguments, **options))

    def ran(self, scan, stages, progress):
        axial = scan.axial()
        model = self.model.sha256, self.precision, self.views
        key = model, _digest(axial.hu), _digest(axial.grid.spacing), _arguments_of(stages)
        return copy.deepcopy(_once(key, lambda: run(self, scan, stages, progress)))

    def registered(*thumbnails):
        key = tuple((_digest(each.hu), _digest(each.is_lung), repr(each.cells.as_lists())) for each in thumbnails)
        return _once(key, lambda: register(*thumbnails))

    monkeypatch.setattr(Detector, "load", staticmethod(loaded))
    monkeypatch.setattr(Detector, "_run", ran)
    monkeypatch.setattr(registration, "register", registered)
