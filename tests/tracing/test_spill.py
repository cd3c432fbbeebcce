import mlx.core as mx

from distq.tracing.spill import Budget, SpillMap


def test_a_map_gives_back_what_it_took_and_its_room():
    budget = Budget(100)
    held = SpillMap(budget)
    trees = [
        (mx.arange(n + 15.0).astype(mx.bfloat16), {"a": (None, 3, mx.arange(n))}) for n in range(5)
    ]
    for key, tree in enumerate(trees):
        held.put(key, tree)
    assert 0 <= budget.room < 40
    assert [repr(held[key]) for key in held] == list(map(repr, trees))
    del held
    assert budget.room == 100
