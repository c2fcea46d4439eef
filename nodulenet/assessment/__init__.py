"""What follows from findings: each guideline's category, the risk of cancer, and emphysema."""
