"""Writing results: CSV, JSON, masks, the HTML report, Slicer markups, DICOM SEG and SR."""
