"""DICOM as hospitals write it: `files` finds the images, `series` chooses, `stack` orders, `volume` assembles."""
