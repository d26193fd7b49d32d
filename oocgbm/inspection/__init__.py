"""What `oocgbm inspect` shows of a model and of the run that trained it.

Start at `facts.py`, which derives the figures from the model and from the run's report (`report_file.py`). `page.py`
shows them as HTML, and `cli/inspect.py` in the terminal. `importance_table.py` serves `oocgbm importance`.
"""
