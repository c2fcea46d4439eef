"""A node beside the PACS: the queue, the DICOM listener, the worker and the senders. It needs the `serve` extra."""
