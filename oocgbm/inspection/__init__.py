"""What `oocgbm inspect` shows of a model and of the run that trained it."""
