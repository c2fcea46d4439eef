"""Following nodules over time: registration, matching, growth, and what guidelines say."""
