"""Writing results: CSV, JSON, masks, the HTML report, Slicer markups, DICOM SEG and SR."""

OUTPUTS = ("csv", "json", "mask", "html", "slicer", "dicom")
DEFAULT_OUTPUTS = ("csv", "json", "mask", "html")
