import threading

from offloom.runtime.events import Event, emit, record, recordings


def test_recordings_nest_and_see_every_thread():
    first, second, third = (Event("launch", 0, name=name) for name in "abc")
    with record() as outer:
        with record():  # as empty as the outer one when it closes
            pass
        emit(first)
        with record() as inner:
            thread = threading.Thread(target=emit, args=(second,))
            thread.start()
            thread.join()
    emit(third)
    assert (outer, inner, recordings) == ([first, second], [second], [])
