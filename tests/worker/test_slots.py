"""A worker takes activities no faster than it starts them."""

import asyncio
from types import SimpleNamespace

from perdure.worker.slots import ActivitySlotSupplier


async def reserve_polled_slots(supplier):
    """Every slot that pollers get at once, and the poller that is left waiting."""
    permits = []
    while (await asyncio.wait([poller := asyncio.create_task(supplier.reserve_slot(None))], timeout=0.01))[0]:
        permits.append(poller.result())
    return permits, poller


def reserve_eager_slots(supplier):
    return list(iter(lambda: supplier.try_reserve_slot(None), None))


async def test_polled_and_eager_activities_do_not_starve_each_other():
    supplier = ActivitySlotSupplier(1000)
    assert len(reserve_eager_slots(supplier)) == 48
    permits, poller = await reserve_polled_slots(supplier)
    assert len(permits) == 16

    supplier.mark_slot_used(SimpleNamespace(permit=permits[0]))
    assert await poller
    assert reserve_eager_slots(supplier) == []


async def test_a_slot_is_released_once_whether_or_not_it_was_used():
    supplier = ActivitySlotSupplier(2)
    used_permit, unused_permit = reserve_eager_slots(supplier)
    supplier.mark_slot_used(SimpleNamespace(permit=used_permit))
    permits, poller = await reserve_polled_slots(supplier)
    assert permits == []

    supplier.release_slot(SimpleNamespace(permit=used_permit, slot_info="an activity"))
    assert await poller
    supplier.release_slot(SimpleNamespace(permit=unused_permit, slot_info=None))
    assert len(reserve_eager_slots(supplier)) == 1
