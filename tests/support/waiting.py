import time


def wait_for(condition, what="the condition", seconds=90):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    pause = 0.01
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(pause)
        pause = min(1.5 * pause, 0.25)
    return value
