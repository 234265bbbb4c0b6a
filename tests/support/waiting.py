import time

LONGEST_PAUSE = 0.25


def wait_for(condition, what="the condition", seconds=90):
    """Returns the first true value of `condition()`."""
    asked = time.monotonic()
    deadline = asked + seconds
    pause = 0.01
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        # A condition that runs a command would otherwise take the CPU from what it waits for.
        time.sleep(min(max(pause, 2 * (time.monotonic() - asked)), LONGEST_PAUSE))
        pause, asked = min(1.5 * pause, LONGEST_PAUSE), time.monotonic()
    return value
