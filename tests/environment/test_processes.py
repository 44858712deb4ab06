from dataworkers.environment import processes


def test_a_process_whose_threads_cannot_be_listed_is_not_deadlocked():
    """Without /proc, as on macOS, that is true of every worker."""
    assert processes.deadlock_of(2**31) is None
