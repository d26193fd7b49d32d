"""A team whose workers are threads of this process."""

import copy
import queue
from concurrent.futures import ThreadPoolExecutor

from oocgbm.runtime.team import Team


class ThreadTeam(Team):
    def __init__(self, rank, mail):
        self.rank, self.size, self.mail = rank, len(mail), mail

    def exchange(self, parts):
        for peer, part in enumerate(parts):
            self.mail[peer][self.rank].put(copy.deepcopy(part))
        return [box.get(timeout=120) for box in self.mail[self.rank]]


def run_as_team(size, work):
    """Call `work(team)` in a thread for each worker, and return the results by rank."""
    mail = [[queue.SimpleQueue() for _ in range(size)] for _ in range(size)]
    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(work, [ThreadTeam(rank, mail) for rank in range(size)]))
