"""Real processes, joined by gloo on the loopback interface, which run the tests' functions."""

import datetime
import multiprocessing.connection
import os
import traceback

import pytest
import torch
import torch.distributed as dist

from support.processes import freeze_heap, process_context

WORLD = 4
SECONDS = 240


def _serve(rank, store_path, connection):
    freeze_heap()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=SECONDS)
    store = dist.FileStore(store_path, WORLD)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=WORLD, timeout=timeout)
    # The last processes, so that a rank in a group is not the rank in the world.
    groups = {n: dist.new_group(list(range(WORLD - n, WORLD))) for n in range(1, WORLD + 1)}
    while True:
        count, function, args = connection.recv()
        try:
            function(groups[count], *args)
            connection.send(None)
        except (Exception, pytest.fail.Exception):
            connection.send(f"rank {rank}: {traceback.format_exc()}")


class Processes:
    def __init__(self, folders):
        self.folders, self.workers = folders, []

    def start(self):
        context, path = process_context(), self.folders.mktemp("ranks") / "store"
        for rank in range(WORLD):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, str(path), theirs), daemon=True)
            process.start()
            theirs.close()
            self.workers.append((process, ours))

    def stop(self):
        for process, _ in self.workers:
            process.kill()
            process.join()
        self.workers = []

    def __call__(self, count, function, *args, outsiders=False):
        """Runs function(group, *args) on each rank of a group, and fails if it raises on any."""
        if not self.workers:
            self.start()
        waiting = [connection for _, connection in self.workers[0 if outsiders else -count :]]
        for connection in waiting:
            connection.send((count, function, args))
        while waiting:
            ready = multiprocessing.connection.wait(waiting, SECONDS)
            try:
                failure = ready[0].recv() if ready else "the ranks are waiting for each other"
            except EOFError:
                failure = "a rank has died"
            if failure:
                self.stop()
                pytest.fail(failure, pytrace=False)
            waiting.remove(ready[0])


def own_piece(tensor, axis, lengths, group):
    return tensor.split(lengths, axis)[dist.get_rank(group)]


def summed(tensor, group):
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


def joined(piece, axis, lengths, group):
    """The whole tensor, from each rank's piece."""
    pieces = [None] * len(lengths)
    dist.all_gather_object(pieces, piece.detach().cpu(), group)
    return torch.cat(pieces, axis).to(piece.device)
