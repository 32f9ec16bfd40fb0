"""The analyses, one to a folder. The modules beside the folders hold what several of them share.

A folder has the public call, its `options.py`, its `result.py` and `figures.py`, its findings and report section in
`report.py`, and the declaration that ties them together in `analysis.py`.
"""
