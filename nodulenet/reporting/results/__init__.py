"""The one owner of a results folder: the facts that it keeps, and all that is derived from them.

Nothing else opens a file in the folder. docs/architecture.md describes the design.
"""
