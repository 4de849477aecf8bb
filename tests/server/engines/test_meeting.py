from paley_server.engines.meeting import Meeting


def test_nobody_is_answered_until_the_last_has_come_or_is_ready():
    meeting = Meeting(3)
    first, second = [], []
    meeting.arrive(None, first.append)
    meeting.arrive(None, second.append)
    assert first == second == []
    meeting.leave()
    meeting.arrive("second's", second.append)
    assert first == second == [[]]
    meeting.arrive("first's", first.append)
    assert (first, second) == ([[], ["second's"]], [[], ["first's"]])
