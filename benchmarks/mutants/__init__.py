"""Scores the audit, and `torch.library.opcheck`, on operators that were broken by rule.

kinds.py, faults.py and forms.py plant faults in small operators. sources.py edits the templates,
and projects.py builds and audits the result. docs/mutants.md has the method and the score.
"""
