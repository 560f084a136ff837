"""What must hold for any sizes and options, tried on examples that are the same at every run."""

import itertools
import tempfile
from pathlib import Path

from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jobs import Augmented, assert_same_run, trainer_for

import trainlab as tl
from trainlab.data.order import Cursor, Order
from trainlab.data.shares import Share
from trainlab.loop.triggers import Interval, as_triggers

seeded = settings(derandomize=True, deadline=None, database=None)


@st.composite
def orders(draw):
    size, batch_size, accumulate = draw(st.integers(1, 60)), draw(st.integers(1, 9)), draw(st.integers(1, 3))
    for_each = st.none() | st.lists(st.integers(0, 5), min_size=size, max_size=size).filter(any)
    options = {"weights": draw(for_each), "lengths": draw(for_each), "shuffle": draw(st.booleans())}
    drop_last = draw(st.booleans()) and size >= batch_size * accumulate
    return Order(size, batch_size, accumulate=accumulate, seed=draw(st.integers(0)), drop_last=drop_last, **options)


@seeded
@given(orders(), st.integers(0, 1000))
def test_an_epoch_has_each_sample_once_or_by_its_weight(order, epoch):
    requests = list(order.requests(epoch))
    indexes = [index for request in requests for part in request.parts for index in part]
    assert (len(requests), len(indexes)) == (order.steps_per_epoch, order.used)
    assert order.size - order.per_step < len(indexes) <= order.size
    assert all(len(part) == order.batch_size for request in requests[:-1] for part in request.parts)
    if order.weights is None:
        assert len(set(indexes)) == len(indexes) and set(indexes) <= set(range(order.size))
    else:
        draws = [draw for request in requests for draw in request.draws]
        assert all(order.weights[indexes] > 0) and len({*zip(indexes, draws, strict=True)}) == len(indexes)


@seeded
@given(orders(), st.integers(0, 1000))
def test_the_cursor_after_any_step_gives_the_rest(order, epoch):
    *requests, last = order.requests(epoch)
    for number, request in enumerate(requests, 1):
        assert list(order.requests(*request.after[:2])) == [*requests[number:], last]
    assert last.after == Cursor(epoch + 1)


@seeded
@given(orders(), st.integers(1, 5))
def test_the_ranks_shares_make_up_each_batch(order, ranks):
    for request in order.requests(0):
        shares = [share for rank in range(ranks) for share in Share(ranks, rank).split(request, None)]
        for number, part in enumerate(request.parts):
            own = [rows for at, _, rows in shares if at == number]
            assert [*itertools.chain(*own)] == [*range(len(part))]
            assert max(map(len, own)) == -(-len(part) // ranks)


triggers = st.builds(tl.steps, st.integers(1, 12)) | st.builds(tl.epochs, st.integers(1, 4))


@seeded
@given(st.lists(triggers, max_size=3), st.integers(1, 7), st.integers(0, 60))
def test_triggers_ring_at_their_multiples_wherever_a_run_resumes(every, per_epoch, resumed):
    assert as_triggers([str(trigger) for trigger in every]) == every
    periods = [trigger.count * (per_epoch if trigger.unit == "epochs" else 1) for trigger in every]
    alarm, steps = Interval(every), range(resumed + 1, 100)
    rung = [step for step in steps if alarm.is_due(step, None if step % per_epoch else step // per_epoch)]
    assert rung == sorted({step for period in periods for step in range(0, 100, period) if step > resumed})


@settings(seeded, max_examples=12)
@given(
    st.fixed_dictionaries(
        {
            "seed": st.integers(0, 99),
            "batch_size": st.integers(2, 5),
            "accumulate": st.integers(1, 2),
            "drop_last": st.booleans(),
            "faults": st.booleans(),
            "sample_weights": st.sampled_from([None, range(14)]),
            "lengths": st.sampled_from([None, range(14)]),
            "validate_every": triggers,
            "log_every": triggers,
            "checkpoint_every": triggers,
        }
    ),
    st.lists(st.integers(1, 4), min_size=1, max_size=3),
)
def test_stopping_anywhere_changes_nothing(options, stops):
    assume(not options["faults"] or options["batch_size"] > 2)  # BatchNorm needs two samples beside a dropped one
    options |= {"train": Augmented(14, options["faults"]), "guard": tl.Guard(max_dropped=1), "device": "cpu"}
    with tempfile.TemporaryDirectory() as folder:
        unbroken, broken = Path(folder, "unbroken"), Path(folder, "broken")
        trainer_for(unbroken, **options).fit(steps=14)
        for steps in stops:
            trainer_for(broken, goal=tl.Goal(steps=14), **options).advance(steps)
        trainer_for(broken, **options).fit(steps=14)
        assert_same_run(broken, unbroken)
