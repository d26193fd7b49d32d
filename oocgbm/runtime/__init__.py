"""Progress, stopping, the machine's limits and the team of workers."""
