"""Runs the distributed tests that come with PyTorch, at three ranks. Most need a GPU or name another backend."""

import os
import sys
import unittest

# PyTorch's tests read these, and the table of features below, as they are imported.
os.environ.update(BACKEND="wireup", WORLD_SIZE="3", OMP_NUM_THREADS="1")

import torch._dynamo  # The forks should not each import it.
import torch.multiprocessing
from torch.testing._internal import common_distributed

for feature in ("plugin", "ddp", "subgroup"):
    common_distributed.DistTestCases.backend_feature[feature].add("wireup")

from torch.testing._internal.distributed import distributed_test  # noqa: E402

# What PyTorch 2.14 gives a new backend. If fewer ran, they would have been skipped by mistake.
AT_LEAST = 66


class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def setUp(self) -> None:
        super().setUp()
        self._start_processes(torch.multiprocessing.get_context("fork").Process)


if __name__ == "__main__":
    common_distributed.TIMEOUT_DEFAULT = 60
    result = unittest.main(defaultTest="Suite", exit=False).result
    passed = result.testsRun - len(result.skipped) - len(result.failures) - len(result.errors)
    print(f"{passed} of PyTorch's tests passed")
    sys.exit(not result.wasSuccessful() or (passed < AT_LEAST and len(sys.argv) == 1))
