"""How a call ends, as "success" or its error's name, to compare the master with a local disk."""

import errno


def local_outcome(call):
    try:
        call()
    except OSError as error:
        return errno.errorcode[error.errno]
    return "success"


async def remote_outcome(call):
    try:
        await call()
    except OSError as error:
        return errno.errorcode[error.errno]
    return "success"
