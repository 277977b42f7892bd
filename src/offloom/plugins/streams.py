"""Which of a device's streams, or queues, the calling thread's work goes to."""

import threading


class _Current(threading.local):
    number = 0  # the program's own threads share stream 0, and each of a device's workers has another


current = _Current()
