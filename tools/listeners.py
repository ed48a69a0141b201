from ..run import Listener, Run


def listeners_for(run: Run) -> list[Listener]:
    return []
