"""Reading: scans, tables, data sets, configs and model files."""
