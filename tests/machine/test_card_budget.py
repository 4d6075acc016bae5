"""Holding a run to its share of a card."""

from contextlib import ExitStack

import pytest
import torch

from snugtune.machine.allocator import CUDA_CONTEXT
from snugtune.machine.budget import Budget, OutOfMemoryError
from snugtune.spec.hardware import Hardware

GIB = 2**30


@pytest.fixture
def shares(monkeypatch):
    """Each allocator's cap, on two faked cards of 8 GiB. The user has capped the second."""
    shares = [1.0, 0.9]
    calls = dict.fromkeys(("set_device", "empty_cache", "reset_peak_memory_stats"), lambda *_: None)
    calls |= {
        "mem_get_info": lambda _: (8 * GIB, 8 * GIB),
        "max_memory_reserved": lambda _: GIB,
        "get_per_process_memory_fraction": shares.__getitem__,
        "set_per_process_memory_fraction": lambda share, card: shares.__setitem__(card, share),
    }
    for name, call in calls.items():
        monkeypatch.setattr(torch.cuda, name, call)
    return shares


def budget_on(card, memory_bytes, context_bytes=None):
    hardware = Hardware(
        name="Card", kind="cuda", device=f"cuda:{card}", memory_bytes=memory_bytes, ram_bytes=None, os="linux"
    )
    return Budget.of(hardware, None, context_bytes)


def test_each_card_of_a_split_model_gets_its_own_cap_and_its_earlier_one_back(shares):
    with ExitStack() as stack:
        for card, gib in ((1, 2), (0, 4)):
            stack.enter_context(budget_on(card, gib * GIB + CUDA_CONTEXT).kept())
        assert shares == [0.5, 0.25]
    assert shares == [1.0, 0.9]


def test_the_cap_leaves_room_for_all_that_the_plan_puts_outside_the_allocator(shares):
    budget = budget_on(0, 5 * GIB, context_bytes=GIB)
    with budget.kept():
        assert (shares[0], budget.peak_bytes()) == (0.5, 2 * GIB)


def test_a_full_mig_slice_counts_as_out_of_memory(shares):
    with pytest.raises(OutOfMemoryError), budget_on(0, 5 * GIB).kept():
        raise RuntimeError('NVML_SUCCESS == r INTERNAL ASSERT FAILED at "CUDACachingAllocator.cpp":995')
