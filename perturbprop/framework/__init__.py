"""What an analysis is declared with, so that studies, the command line and the report need not know it by name.

`analysis.py` has the declaration. The other modules hold what its methods are given and what they return.
"""
