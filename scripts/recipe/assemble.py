"""Writes the recipe's model file: the detector of one file, with the lung and lobe segmenters of another.

python scripts/recipe/assemble.py DETECTOR SEGMENTERS -o OUT
"""

import argparse
from pathlib import Path

from nodulenet.model.model_file import load_model, save_model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("detector", type=Path)
    parser.add_argument("segmenters", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True)
    args = parser.parse_args()
    detector = load_model(args.detector)
    segmenters = load_model(args.segmenters)
    # The recipe trains the segmenters on the same collections as the detector.
    card = detector.card.model_copy(update={"lungs_credit": detector.card.credit})
    save_model(args.output, detector.network, segmenters.lungs, card, segmenters.lobes)


if __name__ == "__main__":
    main()
