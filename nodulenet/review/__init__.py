"""A reader's decisions on a scan's findings, and what follows from them."""
