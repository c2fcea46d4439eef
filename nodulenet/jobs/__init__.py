"""Work on scans from disk: one scan's job, a batch, and a cohort's patients."""
