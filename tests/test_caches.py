from torch_limber._src.caches import Aging


def test_what_is_in_use_outlives_any_number_of_newer_entries():
    cache = Aging(limit=8)
    cache.keep(("hot",), "kept")
    for i in range(100):
        cache.keep((i,), str(i))
        assert cache["hot",] == "kept"
    assert [i for i in range(100) if (i,) in cache or (i,) in cache._old] == list(range(91, 100))
    assert cache[0,] is None


def test_a_long_key_takes_more_room():
    cache = Aging(limit=8)
    for i in range(5):
        cache.keep((i,) * 8, str(i))
    assert [cache[(i,) * 8] for i in range(4)] == [None, None, None, "3"]
