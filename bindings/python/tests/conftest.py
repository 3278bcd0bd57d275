"""`cargo xtask test --only python` runs these against the installed wheel, beside two test hosts with two rails."""

import os

import pytest

# A process that has used OpenMP's threads cannot fork.
os.environ["OMP_NUM_THREADS"] = "1"
pytest.register_assert_rewrite("ranks", "training")
