import gc
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from math import inf, nan
from random import Random
from statistics import median

import pytest

from llmtrace._core.adaptive import AdaptiveTimeout
from llmtrace._core.rule_of_thumb import RuleOfThumb
from tests.replay import SHAPES, count_cuts, replay, score, slowed, synthetic

both = pytest.mark.parametrize("kind", [AdaptiveTimeout, RuleOfThumb])


def steady(seconds, calls, size=1000, **options):
    return synthetic(lambda *_: seconds, lambda *_: size, calls=calls, **{"dead": 0, **options})


def trained(trace, **bounds):
    controller = AdaptiveTimeout(**bounds)
    replay(controller, trace)
    return controller


MOST_PATIENCE = {
    "wide spread": 4,
    "fast, near the floor": 3.5,
    "slow drift": 2.7,
    "ever larger prompts": 3.5,
    "prompt cache, 50% hits": 8,
    "prompt cache, 80% hits": 10,
    "heavy-tailed reasoning": 5,
}


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize("shape", SHAPES)
def test_few_healthy_calls_are_cut_and_dead_ones_are_not_waited_for(shape, seed):
    result = score(AdaptiveTimeout(), synthetic(**SHAPES[shape], seed=seed))
    assert result.healthy_cut <= 0.003
    assert result.patience <= MOST_PATIENCE.get(shape, 2.4)


def test_cache_misses_are_waited_for_when_they_are_common():
    trace = synthetic(**SHAPES["prompt cache, 80% hits"], dead=0)
    assert count_cuts(trace[-1000:], replay(AdaptiveTimeout(), trace)[-1000:]) <= 10


@both
def test_the_limit_is_the_initial_one_for_twenty_calls(kind):
    controller = kind(initial=12)
    assert replay(controller, steady(1, 19)) == [12] * 19
    assert not controller.learned
    controller.observe(1000, 1)
    assert controller.learned
    assert controller.limit(1000) < 12


def test_a_model_slower_than_the_initial_limit_is_learned_from_cuts_alone():
    trace = steady(22, 100, spread=0.1)
    assert count_cuts(trace[20:], replay(AdaptiveTimeout(), trace)[20:]) == 0


def test_unseen_sizes_get_at_least_their_share_and_smaller_ones_no_less_than_the_seen():
    controller = trained(steady(1.5, 300, size=10_000))
    seen = controller.limit(10_000)
    assert controller.limit(50_000) >= 5 * seen
    assert controller.limit(5_000_000) == 60
    assert controller.limit(0) == seen


def test_a_new_size_is_learned_in_a_few_calls_and_is_no_overload():
    controller = trained(steady(1.5, 600))
    for call in steady(4, 40, size=200_000):
        assert replay(controller, [call])[0] > call[1]
        assert not controller.overloaded
    assert controller.limit(200_000) < 12
    assert controller.limit(1000) < 4


@pytest.mark.parametrize("factor", [2, 4, 10])
def test_it_follows_a_slowdown_and_comes_back(factor):
    normal = synthetic(lambda r, i, size: 1 + size / 300_000)
    trace = slowed(normal, 500, 900, factor)
    limits, usual = replay(AdaptiveTimeout(), trace), replay(AdaptiveTimeout(), normal)
    assert count_cuts(trace[500:700], limits[500:700]) <= 15
    assert median(limits[930:980]) < 1.25 * median(usual[930:980])


def test_it_follows_a_slowdown_of_long_prompts_only():
    trace = synthetic(lambda r, i, size: 1.5 + (i >= 500) * size / 20_000, dead=0)
    limits = replay(AdaptiveTimeout(), trace)
    assert count_cuts(trace[500:], limits[500:]) <= 20


def test_long_prompts_are_not_cut_when_a_queue_that_delayed_all_sizes_alike_clears():
    trace = synthetic(lambda r, i, size: 1 + size / 30_000 + 10 * (500 <= i < 1000), dead=0)
    assert count_cuts(trace[1000:], replay(AdaptiveTimeout(), trace)[1000:]) <= 1


def test_one_dead_call_does_not_stretch_the_limit_but_a_run_of_them_does():
    controller = trained(steady(1.5, 300))
    first, second, third, fourth = replay(controller, [(1000, inf)] * 4)
    assert second == pytest.approx(first, rel=0.05)
    assert fourth > 1.9 * third > 3.6 * first


def test_calls_given_up_early_do_not_lower_the_limit():
    controller = trained(steady(5, 300))
    before = controller.limit(1000)
    for _ in range(300):
        controller.observe(1000, 0.1, cut=True)
        controller.observe(1000, 5)
    for _ in range(20):
        controller.observe(1000, 5)
    assert controller.limit(1000) >= 0.95 * before


@both
def test_an_outage_raises_the_overload_signal_and_recovery_clears_it(kind):
    controller = kind()
    replay(controller, steady(1, 300, dead=0.03))
    assert not controller.overloaded
    replay(controller, [(1000, inf)] * 10)
    assert controller.overloaded
    replay(controller, [(1000, inf)] * 500 + steady(1, 150))
    assert not controller.overloaded
    assert controller.limit(1000) <= 8


@both
def test_uncut_times_above_the_limit_count_as_overload(kind):
    controller = kind()
    replay(controller, steady(1, 300))
    for _ in range(10):
        controller.observe(1000, 100)
    assert controller.overloaded


def test_a_limit_at_its_ceiling_is_an_overload_even_without_cuts():
    controller = trained(steady(1, 100) + steady(35, 100, spread=0.05))
    assert replay(controller, steady(35, 300, spread=0.05)) == [60] * 300
    assert controller.overloaded


def test_idle_gaps_start_at_the_ceiling_without_an_overload_and_settle_on_the_floor():
    controller = AdaptiveTimeout(floor=10, ceiling=30, initial=30)
    for call in steady(0.05, 300, size=0, spread=1):
        replay(controller, [call])
        assert not controller.overloaded
    assert controller.limit(0) == 10


def test_idle_limit_rises_for_a_model_that_often_pauses():
    gaps = synthetic(lambda r, *_: 12 if r.random() < 0.25 else 0.1, lambda *_: 0, 0.1, dead=0)
    limits = replay(AdaptiveTimeout(floor=10, ceiling=30, initial=30), gaps)
    assert count_cuts(gaps, limits) <= 15


@both
def test_seeds_give_a_learned_limit_whatever_their_order(kind):
    controller = kind()
    controller.seed(sorted(steady(8, 5000), key=lambda call: call[1]))
    assert controller.learned
    assert 15.5 < controller.limit(1000) < 19


@both
def test_seeds_are_ignored_once_it_has_learned_and_no_seeds_change_nothing(kind):
    controller = kind()
    controller.seed([])
    assert not controller.learned
    replay(controller, steady(1, 20))
    before = controller.limit(1000)
    controller.seed(steady(9, 200))
    assert controller.limit(1000) == before


@pytest.mark.parametrize("seeded", [0.3, 20])
def test_its_own_calls_soon_outweigh_wrong_seeds(seeded):
    controller = AdaptiveTimeout()
    controller.seed(steady(seeded, 200))
    trace = steady(3, 30)
    assert count_cuts(trace, replay(controller, trace)) <= 5
    assert 5.5 < controller.limit(1000) < 9


@both
@pytest.mark.parametrize("bad", [-1, nan, inf])
def test_bad_input_is_refused_by_name_and_changes_nothing(kind, bad):
    controller = kind()
    for name, call in [
        ("size", lambda: controller.limit(bad)),
        ("size", lambda: controller.observe(bad, 1)),
        ("seconds", lambda: controller.observe(1, bad)),
        ("seconds", lambda: controller.seed([(1, 1)] * 50 + [(1, bad)])),
        ("floor", lambda: kind(floor=bad)),
        ("ceiling", lambda: kind(ceiling=bad)),
        ("initial", lambda: kind(initial=bad)),
    ]:
        with pytest.raises(ValueError, match=name):
            call()
    assert not controller.learned


def wild_calls(seed, count):
    random = Random(seed)
    sizes, waits = [0, 1, 1000, 10**6, 2**62], [0, 1e-300, 0.5, 3, 59, 1e300]
    while count > 0:
        run = random.choice([1, 1, 8, 40])
        yield from [(random.choice(sizes), random.choice(waits), random.random() < 0.3)] * run
        count -= run


def stays_in_bounds(controller, seed):
    for size, seconds, cut in wild_calls(seed, 2000):
        controller.observe(size, seconds, cut)
        assert 3 <= controller.limit(size) <= 40
        assert 3 <= controller.limit(777) <= 40


@both
@pytest.mark.parametrize("seed", range(5))
def test_the_limit_stays_in_bounds_on_any_input(kind, seed):
    stays_in_bounds(kind(floor=3, ceiling=40, initial=100), seed)


@both
def test_threads_leave_it_sound(kind):
    controller = kind(floor=3, ceiling=40)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(5) as pool:
            jobs = [pool.submit(controller.seed, steady(2, 200))]
            jobs += [pool.submit(stays_in_bounds, controller, seed) for seed in range(4)]
            for job in jobs:
                job.result()
    finally:
        sys.setswitchinterval(interval)
    replay(controller, steady(1, 500))
    assert controller.limit(1000) == 3


def test_memory_does_not_grow_with_calls():
    controller, trace = AdaptiveTimeout(), synthetic()
    only_ours = [tracemalloc.Filter(True, "*/llmtrace/_core/*")]

    def held_after(rounds):
        replay(controller, trace * rounds)
        gc.collect()
        return sum(
            block.size for block in tracemalloc.take_snapshot().filter_traces(only_ours).traces
        )

    tracemalloc.start()
    try:
        early, late = held_after(1), held_after(5)
    finally:
        tracemalloc.stop()
    assert 0 < late < early + 5000


@pytest.mark.parametrize(("p95", "limit"), [(1, 8), (10, 15), (14, 20)])
def test_the_rule_of_thumb_is_one_and_a_half_p95s_within_its_bounds(p95, limit):
    rule = RuleOfThumb()
    for seconds in [50] * 100 + [0.5] * 94 + [p95] + [50] * 5:
        rule.observe(1000, seconds)
    assert rule.limit(1) == rule.limit(10**6) == limit


def test_the_rule_of_thumb_learns_nothing_from_cuts():
    assert replay(RuleOfThumb(), steady(1, 100) + steady(30, 200))[-1] == 8
