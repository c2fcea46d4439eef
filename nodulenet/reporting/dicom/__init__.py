"""A result as DICOM objects. It needs the `dicom` extra."""
