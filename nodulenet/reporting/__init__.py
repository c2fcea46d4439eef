"""Writing results: CSV, JSON, masks, the HTML pages, Slicer markups, DICOM SEG and SR. None of it needs torch."""
