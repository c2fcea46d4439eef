"""Reports on the installation, and on whether every way of running a network agrees."""
